"""A CUDA graph's rules, on the CPU.

Capture records each operator with its numbers and the addresses of its tensors, and
changes nothing. What it allocates belongs to the graph, and holds no value before a replay.
A tensor made from Python's numbers in capture counts as the host's, and all others as the
device's.
"""

import weakref
from contextlib import contextmanager
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
HOST_READS = (aten._local_scalar_dense, aten.equal, aten.nonzero, aten.masked_select)


class GraphError(Exception):
    """On a GPU this would be an error in capture, or a wrong value in a replay."""


class Place:
    """Where a tensor lay. It does not keep the memory alive."""

    def __init__(self, tensor):
        storage = tensor.untyped_storage()
        self.storage, self.address = weakref.ref(storage), storage.data_ptr()
        self.view = tensor.storage_offset(), tensor.shape, tensor.stride()
        self.dtype = tensor.dtype

    def tensor(self):
        storage = self.storage()
        if storage is None or storage.data_ptr() != self.address:
            raise GraphError("a replay uses memory that has been freed")
        return torch.empty(0, dtype=self.dtype).set_(storage, *self.view)


def tensors_in(tree):
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor)]


def storages_of(tree):
    return {id(s := x.untyped_storage()): s for x in tensors_in(tree)}


class WarmUp(TorchDispatchMode):
    """A plan fits only under the modes that it was made under. One that is made under
    this mode fits in a recorded graph, as any does in a real one."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


class RecordedGraph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self._calls, self._pool, self._host, self._before = [], {}, {}, {}

    @contextmanager
    def capture(self, module=torch.cuda):
        """`module` is the one of torch's that is to say that it is capturing."""
        tolist = torch.Tensor.tolist

        def checked_tolist(tensor):
            if id(tensor.untyped_storage()) not in self._host:
                raise GraphError("capture reads the device by tolist")
            return tolist(tensor)

        try:
            with (
                mock.patch.object(module, "is_initialized", lambda: True),
                mock.patch.object(module, "is_current_stream_capturing", lambda: True),
                mock.patch.object(torch.Tensor, "tolist", checked_tolist),
                self,
            ):
                yield self
        finally:
            for storage, before in self._before.values():
                storage.copy_(before)
            for storage in self._pool.values():
                storage.fill_(0xFF)
            self._host, self._before = {}, {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        given = storages_of((args, kwargs))
        from_python = func is aten.lift_fresh.default
        if from_python or given and given.keys() <= self._host.keys():
            result = func(*args, **kwargs)
            self._host |= storages_of(result)
            return result
        if func.namespace != "aten":
            return func(*args, **kwargs)
        self._check(func, args, kwargs)
        for key in given.keys() - self._pool.keys() - self._before.keys():
            self._before[key] = given[key], given[key].clone()
        inputs = tree_map_only(torch.Tensor, self._recorded, (args, kwargs))
        result = func(*args, **kwargs)
        made = {k: x for k, x in storages_of(result).items() if k not in given}
        self._pool |= made
        outputs = [Place(x) for x in tensors_in(result)] if made else []
        if made or func._schema.is_mutable:
            self._calls.append((func, inputs, outputs))
        return result

    def record(self, kernel, *arguments):
        """For a launch that does not go through torch's dispatcher."""
        inputs = tree_map_only(torch.Tensor, self._recorded, (arguments, {}))
        self._calls.append((kernel, inputs, []))

    def _check(self, func, args, kwargs):
        unsized = func is aten.repeat_interleave.Tensor and "output_size" not in kwargs
        if func.overloadpacket in HOST_READS or unsized:
            raise GraphError(f"capture reads the device by {func}")
        for x in tensors_in((args, kwargs)):
            by_value = x.ndim == 0 and func is not aten.copy_.default
            if id(x.untyped_storage()) in self._host and not by_value:
                raise GraphError(f"capture copies from the host for {func}")

    def _recorded(self, x):
        return x.clone() if id(x.untyped_storage()) in self._host else Place(x)

    @torch.no_grad()
    def replay(self):
        for func, inputs, outputs in self._calls:
            args, kwargs = tree_map_only(Place, Place.tensor, inputs)
            results = tensors_in(func(*args, **kwargs))
            for place, result in zip(outputs, results, strict=False):
                place.tensor().copy_(result)
