"""Running other tools' graphs."""
