"""Compiles and launches the stages that the compiler wrote in Triton."""
