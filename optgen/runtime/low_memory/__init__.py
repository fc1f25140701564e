"""The storages behind `rounding` and `state_dtype`."""
