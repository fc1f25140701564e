"""Builds and launches the stages that the compiler wrote in C."""
