"""torch's global modes during a step."""

import torch

from .torch_private import set_grad_enabled

_AUTOCAST_DEVICES = ("cpu", "cuda")


class StepModes:
    """Autograd records only a differentiable step. Autocast is off, as it would take a
    step's matrix products down to 16 bits."""

    def __init__(self, differentiable: bool) -> None:
        self._differentiable = differentiable

    def __enter__(self) -> None:
        self._grad_enabled = torch.is_grad_enabled()
        self._casting = list(filter(torch.is_autocast_enabled, _AUTOCAST_DEVICES))
        set_grad_enabled(self._differentiable)
        for device_type in self._casting:
            torch.set_autocast_enabled(device_type, False)

    def __exit__(self, *_: object) -> None:
        set_grad_enabled(self._grad_enabled)
        for device_type in self._casting:
            torch.set_autocast_enabled(device_type, True)
