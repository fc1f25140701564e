"""`optgen race`: trains a small model with several optimizers, on equal terms."""

from optgen.racing.task import Task

__all__ = ["Task"]
