"""A GPU's memory and stream, and choosing tokens there."""
