"""PEFT's LoRA adapters, merged into a checkpoint's weights as they are read."""
