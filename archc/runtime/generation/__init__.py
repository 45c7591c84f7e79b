"""The generation loop under `generate`, `archc run` and `archc serve`, for every target."""
