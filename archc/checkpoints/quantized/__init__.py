"""Quantised checkpoints: the schemes that their configs declare, and their codes and scales."""
