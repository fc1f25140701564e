"""torch's global modes during a step."""

import torch

from .torch_private import set_grad_enabled, without_autocast


class StepModes:
    """Autograd records only a differentiable step. Autocast is off, as it would take a
    step's matrix products down to 16 bits."""

    def __init__(self, differentiable: bool) -> None:
        self._differentiable = differentiable

    def __enter__(self) -> None:
        self._grad_enabled = torch.is_grad_enabled()
        set_grad_enabled(self._differentiable)
        self._autocast_off = without_autocast()
        self._autocast_off.__enter__()

    def __exit__(self, *_: object) -> None:
        self._autocast_off.__exit__(None, None, None)
        set_grad_enabled(self._grad_enabled)
