"""What the functions that run on both ranks share."""

import functools
from contextlib import contextmanager

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.utils._python_dispatch import TorchDispatchMode

from optgen.checking.admission import accepted_shapes
from tests import support
from tests.integration.own_specs import OWN
from tests.integration.pair import RANKS
from tests.support import SPECS, WIDE, fed_step, params_of, random_tensors

EVERY_SPEC = [*SPECS, *OWN]
_KINDS = ("AdamW", "Rprop", "Adafactor", "Muon", "SOAP", "Prodigy", "AdamWScheduleFree")
SAMPLE = EVERY_SPEC if WIDE else _KINDS
LAYOUTS = [
    ((6, 4), Shard(0)),
    ((6, 4), Shard(0)),
    ((6, 4), Shard(1)),
    ((5, 7), Shard(0)),  # uneven
    ((5, 7), Shard(1)),
    ((1, 6), Shard(0)),  # empty on the second rank
    ((4, 3), Replicate()),
    ((4, 3), None),  # a plain tensor
    ((3, 2, 3), Shard(1)),
    ((3, 2, 2, 2), Shard(0)),
    ((7,), Shard(0)),
    ((1,), Shard(0)),
    ((), Replicate()),
]


@functools.cache
def mesh(shape=(RANKS,)):
    names = ("replicas", "shards")[-len(shape) :]
    return init_device_mesh("cpu", shape, mesh_dim_names=names)


def class_of(name):
    return (SPECS | OWN)[name].build()


def required(name):
    return support.required(name) if name in SPECS else {}


def make(name, params, **keywords):
    if name in SPECS:
        return support.make(name, params, **keywords)
    return class_of(name)(params, **keywords)


def takes_dense_gradients(name):
    return class_of(name).rule.sparse != "only"


def takes(name, shape):
    return bool(accepted_shapes(class_of(name), required(name), [tuple(shape)]))


def placed(tensor, placement):
    if placement is None:
        return tensor.clone()
    return distribute_tensor(tensor.clone(), mesh(), [placement], src_data_rank=None)


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def twin_parameters(layouts, dtype=torch.float64):
    """The same parameters twice: sharded, and whole."""
    values = random_tensors([shape for shape, _ in layouts], dtype=dtype)
    sharded = [placed(x, where) for x, (_, where) in zip(values, layouts, strict=True)]
    return [list(map(torch.nn.Parameter, each)) for each in (sharded, values)]


def set_gradients(optimizer, seed):
    params = params_of(optimizer)
    grads = random_tensors([p.shape for p in params], 1000 + seed, params[0].dtype)
    for p, grad in zip(params, grads, strict=True):
        p.grad = placed(grad, p.placements[0] if isinstance(p, DTensor) else None)


def take_steps(optimizer, steps):
    for seed in steps:
        set_gradients(optimizer, seed)
        fed_step(optimizer)


def assert_same(ours, theirs, tolerance=1e-9, context=""):
    torch.testing.assert_close(
        [whole(p.detach()) for p in ours],
        [whole(p.detach()) for p in theirs],
        rtol=tolerance,
        atol=tolerance,
        msg=lambda text: f"{context}\n{text}",
    )


@contextmanager
def recorded_operations():
    """The names of the operations that reach the dispatcher, collectives included."""
    names = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            if DTensor in types:
                return NotImplemented  # It comes back as local work and collectives.
            names.append(str(operation))
            return operation(*args, **kwargs or {})

    with Recorder():
        yield names


def collectives_of_a_step(optimizer):
    set_gradients(optimizer, 0)
    with recorded_operations() as names:
        fed_step(optimizer)
    return [name for name in names if "c10d" in name]
