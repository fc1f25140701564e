"""One parameter and its states as the equations see them, outside of a step."""

from collections.abc import Callable

from torch import Tensor

from ..core.scalars import Value, widest_dtype
from ..core.states import ParamStates
from ..core.storage import compute_dtype
from ..core.strides import real_view
from ..core.terms import Entry, StateShape
from ..core.uploads import moved


def working_copies(
    states: ParamStates,
    entry: Entry,
    view: Callable[[Tensor], Tensor],
    copy: bool = True,
) -> tuple[Tensor, list[Value]]:
    """`view` gives all of a sharded tensor, or this rank's part. Without `copy`, those
    that need no conversion are the tensors themselves."""
    rule, p, group = states.rule, states.p, states.group
    dtype, extra_key = compute_dtype(p.dtype), states.storage.extra_key("")
    extra = view(entry[extra_key]) if extra_key else None
    weights = states.storage.decode(real_view(view(p)), extra, dtype)
    values: list[Value] = []
    for info in rule.like_param + rule.small:
        is_scalar = info.shape is StateShape.SCALAR
        if info.shape is StateShape.SHARED:
            values.append(moved(group[info.key], p.device))
        elif info not in states.existing or states.is_elsewhere(info.key, entry):
            values.append(0.0 if is_scalar else None)
        else:
            _, storage = states.checked(info, entry)
            value = real_view(view(storage.values(info.key, entry, states.placement)))
            wanted = widest_dtype(p.device) if is_scalar else dtype
            value = value.to(p.device, wanted, copy=copy)
            shape = value.shape if info.like_param else states.working_shape(info)
            values.append(value.view(shape))
    return weights.clone() if copy else weights, values
