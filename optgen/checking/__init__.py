"""Checks of generated code: the reference interpreter, and `optgen verify`."""
