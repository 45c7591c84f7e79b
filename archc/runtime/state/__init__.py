"""A model's state between calls: its rows, the memory that holds them, and its file."""
