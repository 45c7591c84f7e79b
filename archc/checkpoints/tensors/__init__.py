"""A checkpoint's stored tensors, and how a model's weights lie in them."""
