"""A stage as a torch function of flat tensors, with its loads and stores."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core.job import unless_skipped
from ..core.operands import PARAM
from .launch import Action, Launch, Stage


class Variant(NamedTuple):
    """All that such a function is specialised on."""

    stage: Stage
    switches: tuple[bool, ...]
    storages: tuple[Any, ...]
    """Each operand's; None for one that is absent or that the stage does not touch."""
    wanted: tuple[bool, ...]
    """For each output."""
    dtype: torch.dtype
    reduces: bool = True
    """False leaves the reductions to the caller, whose tensors hold several parameters."""
    indexed: bool = False
    """Whether the last input gives each element's index, as the caller has packed them."""

    @classmethod
    def of(cls, launch: Launch) -> "Variant":
        job, stage, switches = launch.job, launch.stage, launch.job.scalars.switches
        used = {PARAM, *stage.reads, *stage.written(switches)}
        storages = (x.storage if x and x.index in used else None for x in job.operands)
        wanted = (output.is_wanted(switches) for output in stage.outputs)
        return cls(
            stage, launch.switches, tuple(storages), tuple(wanted), job.batch.dtype
        )


@functools.cache
def kernel_function(variant: Variant) -> Callable[..., list[Tensor]]:
    """It stores in place, and returns the other outputs that are wanted."""
    stage, switches, storages, wanted, dtype, reduces, indexed = variant
    function, reads, outputs = stage.function, stage.reads, stage.outputs

    def kernel(
        data: Any, extras: Any, inputs: Any, scalars: Any, counters: Any, skip: Any
    ) -> list[Tensor]:
        zero = data[PARAM].new_zeros((), dtype=dtype)
        loaded = [
            zero if data[i] is None else storages[i].decode(data[i], extras[i], dtype)
            for i in reads
        ]
        if torch.is_grad_enabled():  # Autograd needs what the stores overwrite.
            loaded = [value.clone() for value in loaded]
        given = [zero if x is None else x for x in inputs]
        numbers = scalars.unbind() if isinstance(scalars, Tensor) else scalars
        if indexed:
            loaded.insert(0, given.pop())
        elif stage.draws:
            loaded.insert(0, torch.arange(data[PARAM].numel(), device=zero.device))
        values = function(zero, *loaded, *given, *numbers, *switches)
        results, stores = [], []
        for output, is_wanted, value in zip(outputs, wanted, values, strict=True):
            if not is_wanted:
                continue
            if any(value is old for old in loaded):
                value = value.clone()
            value, index = value.expand(data[PARAM].shape), output.operand
            if output.action is Action.STORE:
                counter = 0 if counters is None else counters[index]
                stored, extra = storages[index].encode(value, counter)
                stores += [(data[index], stored), (extras[index], extra)]
            elif output.action is Action.KEEP or output.dim is not None or not reduces:
                results.append(value)
            elif output.action is Action.AMAX:
                results.append(value.amax())
            else:  # Inductor would compile a float32 sum again past 4,096 elements.
                results.append(
                    value.sum(dtype=torch.float64 if value.is_cpu else dtype)
                )
        for target, value in stores:
            if value is not None:
                target.copy_(unless_skipped(skip, target, value))
        return results

    return kernel
