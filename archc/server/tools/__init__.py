"""Tool calls: how a model writes them, and reading them back."""
