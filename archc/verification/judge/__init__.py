"""Measuring errors, holding them to tolerances, and finding the block that they belong to."""
