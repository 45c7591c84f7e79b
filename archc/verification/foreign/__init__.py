"""Validating other tools' exports, and comparing two bundles or graphs."""
