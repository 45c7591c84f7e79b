"""One backend for each target, under the target's name. Each writes the fused graph and knows nothing about mixers."""
