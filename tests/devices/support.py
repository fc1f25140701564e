import pytest
import torch

from tests.support import SPECS, algorithm, params_of

DENSE = [name for name in SPECS if name != "SparseAdam"]


def capturable_specs():
    """No constant, as the ranks import this module and need few of the specs."""
    return [name for name in DENSE if not algorithm(name).decomposes]


def sample(values, *usual):
    """All of them under `make test-all`, and the `usual` ones under `make test`."""
    return [
        pytest.param(x, marks=[] if x in usual else pytest.mark.wide) for x in values
    ]


def snapshot(optimizer):
    """Copies of the parameters, their states and the shared numbers."""
    entries = [{"p": p, **optimizer.state.get(p, {})} for p in params_of(optimizer)]
    group = optimizer.param_groups[0]
    entries.append({info.key: group[info.key] for info in optimizer.rule.shared})
    return [
        {key: torch.as_tensor(x).detach().clone() for key, x in entry.items()}
        for entry in entries
    ]
