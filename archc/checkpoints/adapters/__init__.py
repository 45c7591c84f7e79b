"""PEFT's LoRA adapters, read as changes to a checkpoint's weights."""
