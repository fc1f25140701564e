"""Refuses the parameters and gradients that an optimizer cannot step."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from .options import with_numbers
from .rule import Rule, Sparse
from .storage import FLOATS
from .strides import fits_its_storage, has_memory, overlaps_itself
from .terms import Group, facts_of


def check_new_group(rule: Rule, group: Group, number: int) -> None:
    """What the followed classes refuse at once. The rest waits for the step, as in torch."""

    def refuse(kind: str, test: Callable[[Tensor], bool], reason: str) -> None:
        if places := [[number, i] for i, p in enumerate(group["params"]) if test(p)]:
            raise ValueError(f"{kind} params at indices {places}: {rule.name} {reason}")

    numbers = with_numbers(rule, group)
    if rule.sparse is Sparse.ONLY:
        refuse("Sparse", lambda p: p.is_sparse, "requires dense parameter tensors")
        if not rule.complex:
            refuse("Complex", Tensor.is_complex, "does not support complex parameters")
    for p in group["params"]:
        if is_lazy(p):  # It has no shape until the first forward pass.
            continue
        if rule.decomposes and group.get("capturable"):
            check_parameter(rule, p, group)
        if rule.check_parameter and (rule.complex or not p.is_complex()):
            rule.check_parameter(numbers, facts_of(p))


def check_parameter(rule: Rule, p: Tensor, group: Group) -> None:
    if p.layout is not torch.strided:
        raise RuntimeError(f"{rule.name} requires dense parameter tensors")
    if p.is_complex() and not rule.complex:
        raise RuntimeError(f"{rule.name} does not support complex parameters")
    if p.dtype.to_real() not in FLOATS:
        raise RuntimeError(f"{rule.name} does not support {p.dtype} parameters")
    if overlaps_itself(rule.placement(p).local(p)):
        raise RuntimeError(
            "several elements of a parameter share one place in memory; clone it"
        )
    if rule.decomposes and group.get("capturable"):
        raise ValueError(
            f"{rule.name} cannot be capturable: its decompositions read values back to the host"
        )


def check_memory(rule: Rule, values: Iterable[object]) -> None:
    """Not even torch's own operations may read such a tensor: they would crash."""
    parts = (rule.placement(x).local(x) for x in values if isinstance(x, Tensor))
    if not all(map(fits_its_storage, filter(has_memory, parts))):
        raise RuntimeError(
            "a parameter, gradient or state has had its memory freed, or never had any"
        )


def check_gradient(rule: Rule, p: Tensor, grad: Tensor) -> None:
    if grad.layout is torch.strided:
        if rule.sparse is Sparse.ONLY:
            raise RuntimeError(f"{rule.name} does not support dense gradients")
    elif not (rule.sparse and grad.is_sparse):
        kind = "sparse" if grad.is_sparse else str(grad.layout)
        raise RuntimeError(f"{rule.name} does not support {kind} gradients")
    fits = (
        grad.shape == p.shape
        and grad.device == p.device
        and grad.is_complex() == p.is_complex()
        and grad.dtype.to_real() in FLOATS
        and rule.placement(grad).sharded == rule.placement(p).sharded
    )
    if not fits:
        raise RuntimeError(
            f"a {grad.dtype} gradient of shape {tuple(grad.shape)} on {grad.device} does not "
            f"fit its {p.dtype} parameter of shape {tuple(p.shape)} on {p.device}"
        )
