"""What users do to an optimizer between steps. Each takes the optimizer and a parameter."""

import collections
import copy

import torch

from tests.support import params_of


def _change_states(optimizer, p, change):
    entry = optimizer.state.get(p, {})
    for key, value in entry.items():
        if key != "step" and torch.is_tensor(value) and value.shape == p.shape:
            entry[key] = change(value)


def _transposed(x):
    return x.mT.contiguous().mT if x.ndim > 1 else x.clone()


def _set_count(optimizer, p, change):
    entry = optimizer.state.get(p, {})
    if "step" in entry:
        entry["step"] = change(entry["step"])


def scale_states_in_place(optimizer, p):
    _change_states(
        optimizer, p, lambda x: x.mul_(1.5 if _is_square(optimizer, p, x) else 0.5)
    )


def _is_square(optimizer, p, x):
    """Second moments only grow here, so that a centred variance stays positive."""
    return x is optimizer.state[p].get("square_avg")


def replace_states(optimizer, p):
    _change_states(
        optimizer, p, lambda x: x * (1.5 if _is_square(optimizer, p, x) else 0.5)
    )


def transpose_states(optimizer, p):
    _change_states(optimizer, p, _transposed)


def move_the_memory_of_states(optimizer, p):
    _change_states(optimizer, p, lambda x: x.set_(x.clone()))


def share_the_memory_of_states(optimizer, p):
    _change_states(optimizer, p, torch.Tensor.share_memory_)


def write_the_count(optimizer, p):
    _set_count(optimizer, p, lambda step: step.add_(7) if torch.is_tensor(step) else 7)


def replace_the_count(optimizer, p):
    _set_count(optimizer, p, lambda step: step + 3)


def delete_an_entry(optimizer, p):
    optimizer.state.pop(p, None)


def copy_an_entry(optimizer, p):
    if p in optimizer.state:
        optimizer.state[p] = copy.deepcopy(optimizer.state[p])


def replace_the_state(optimizer, p):
    optimizer.state = collections.defaultdict(dict)


def replace_the_groups(optimizer, p):
    optimizer.param_groups = [
        group | {"lr": group["lr"] * 0.5, "params": list(group["params"])}
        for group in optimizer.param_groups
    ]


def list_in_a_second_group(optimizer, p):
    optimizer.param_groups.append(optimizer.param_groups[0] | {"params": [p]})


def reorder_the_parameters(optimizer, p):
    optimizer.param_groups[0]["params"].reverse()


def swap_alike_parameters(optimizer, p):
    params = optimizer.param_groups[0]["params"]
    params[0], params[-1] = params[-1], params[0]


def turn_maximize(optimizer, p):
    for group in optimizer.param_groups:
        if "maximize" in group:
            group["maximize"] = not group["maximize"]


def turn_the_decay(optimizer, p):
    for group in optimizer.param_groups:
        if "weight_decay" in group:
            group["weight_decay"] = 0 if group["weight_decay"] else 0.1


def write_the_parameter(optimizer, p):
    p.data.mul_(0.9)


def replace_the_parameters_data(optimizer, p):
    p.data = p.data * 0.9


def transpose_the_parameter(optimizer, p):
    p.data = _transposed(p.data)


def replace_the_parameter(optimizer, p):
    new = torch.nn.Parameter(p.detach() * 0.9)
    for group in optimizer.param_groups:
        group["params"] = [new if q is p else q for q in group["params"]]
    if p in optimizer.state:
        optimizer.state[new] = optimizer.state.pop(p)


def prune_the_parameter(optimizer, p):
    """Drops the last row of it and of its states, as Gaussian splatting does."""
    entry = optimizer.state.get(p, {})
    tensors = {k: x for k, x in entry.items() if torch.is_tensor(x) and x.ndim}
    if p.ndim and len(p) > 2 and all(x.shape == p.shape for x in tensors.values()):
        entry.update({key: x[:-1].clone() for key, x in tensors.items()})
        p.grad, p.data = None, p.data[:-1].clone()


def flatten_into_one_buffer(optimizer, p):
    params = params_of(optimizer)
    flat = torch.cat([q.detach().reshape(-1) for q in params])
    torch.nn.utils.vector_to_parameters(flat, params)


EDITS = {
    name: value
    for name, value in list(globals().items())
    if getattr(value, "__module__", None) == __name__ and not name.startswith("_")
}
