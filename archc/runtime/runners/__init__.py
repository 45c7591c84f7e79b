"""What runs a bundle's graph: a runner for each target, and those that chain pipeline stages."""
