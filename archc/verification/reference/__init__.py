"""What a graph is held to: eager execution, with or without a build's rounding, and transformers."""
