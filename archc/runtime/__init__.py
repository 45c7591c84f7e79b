"""Loading and running bundles. It needs no compiler, and torch only under torchrun or to choose tokens on a GPU."""
