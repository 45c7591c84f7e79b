"""Loading and running bundles. Imports neither torch nor numba, but for stages under torchrun."""
