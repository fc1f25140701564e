"""Fake tensors on devices that this machine lacks. They refuse to mix devices, as real
ones do."""

import ctypes
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import torch
from torch._subclasses import FakeTensorMode
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

from tests.devices.recorded_graph import storages_of, tensors_in
from tests.support import fed_step, params_of

aten = torch.ops.aten
CUDA, XPU, MPS, META = 1, 12, 13, 14
"""Their numbers in `c10::DeviceType`."""


@contextmanager
def _guards_for_absent_devices():
    """Indexing, `to` and `copy_` switch to a tensor's device, even a fake one's. The
    absent devices borrow the meta device's switch, which does nothing."""
    library = next(Path(torch.__file__).parent.glob("lib/libc10.*"))
    guards = (ctypes.c_void_p * (META + 1)).in_dll(
        ctypes.CDLL(str(library)), "_ZN3c104impl26device_guard_impl_registryE"
    )
    before = list(guards)
    guards[CUDA] = guards[XPU] = guards[MPS] = guards[META]
    try:
        with mock.patch.object(torch.cuda, "is_available", lambda: False):
            yield
    finally:
        guards[:] = before


class Traffic(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.collectives, self.non_blocking = set(), set()
        """The kinds of devices of each; for a copy, the source's and the target's."""
        self.written = {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        kwargs = kwargs or {}
        if func is aten._to_copy.default and kwargs.get("device") == torch.device(
            "meta"
        ):
            # The borrowed switch has been asked which GPU is the current one.
            kwargs = kwargs | {"device": torch.device("cuda:0")}
        result = func(*args, **kwargs)
        if func._schema.is_mutable:
            self.written |= storages_of(args[:1])
        if "c10d" in func.namespace:
            self.collectives.update(x.device.type for x in tensors_in(args))
        if func is aten._to_copy.default and kwargs.get("non_blocking"):
            self.non_blocking.add((args[0].device.type, result.device.type))
        if func is aten.copy_.default and args[2:] == (True,):
            self.non_blocking.add((args[1].device.type, result.device.type))
        return result


@contextmanager
def fake_devices():
    """Fails on an unsafe copy. A non-blocking one to the host may be read before it ends.
    One from the host may outlast its source, but on CUDA, which stages it at once."""
    with (
        _guards_for_absent_devices(),
        FakeTensorMode(allow_non_fake_inputs=True),
        Traffic() as traffic,
    ):
        yield traffic
    assert {(a, b) for a, b in traffic.non_blocking if a != b} <= {("cpu", "cuda")}


def assert_steps_at_home(optimizer):
    """Two steps write each parameter, and leave its states on its device."""
    for _ in range(2):
        with Traffic() as traffic:
            fed_step(optimizer)
    for p in params_of(optimizer):
        states = [x for key, x in optimizer.state[p].items() if key != "step"]
        local = p.to_local() if isinstance(p, DTensor) else p
        assert id(local.untyped_storage()) in traffic.written
        assert all(x.device == p.device for x in states if torch.is_tensor(x))
