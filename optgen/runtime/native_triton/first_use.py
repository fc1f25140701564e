"""Kernels that the user did not ask for step small tensors of their own first.

Each kernel runs beside its stage in torch's operations, on made-up scalars, as a real
step may start from zeros and at a rate of 0. Then a whole step runs beside foreach.
"""

import collections
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core.batch import GroupRequest
from ..core.choosing import Preference, eager_implementation
from ..core.engine import Engine
from ..core.job import Job, Unbuildable
from ..core.operands import GRAD, PARAM, Operand
from ..core.placement import UNSHARDED
from ..core.rule import Reach
from ..core.storage import Storage
from ..core.uploads import is_capturing
from ..stages.launch import Action, Kernels, Launch, Output, Window
from ..stages.torch_kernels import TorchKernels
from .kernels import Build, TritonKernels
from .programs import TritonProgram, arguments_of

_ROWS, _COLUMNS = 66, 70
_SIZE = _ROWS * _COLUMNS
"""Two whole tiles and a tail, and enough for 8-bit states."""
_COUNT = 3
"""Tensors: a positive one, one of both signs, and one that is also unaligned."""
_MARGIN = 256
_NOISE = 1e-4
_HOPPER = (9, 0)
_KNOWN_AFTER_HOPPER = {(10, 0), (10, 1), (10, 3), (11, 0), (12, 0), (12, 1)}
"""For a GPU that its LLVM has never heard of, Triton ends the process, and raises nothing."""
_passed: set[tuple[TritonProgram, torch.device]] = set()


class CheckedKernels(TritonKernels):
    def build(self, job: Job, builds: list[Build]) -> None:
        device = job.batch.device
        builds = [x for x in builds if (x.program, device) not in _passed]
        if not builds:
            return
        if is_capturing(device):
            raise Unbuildable(
                "a Triton kernel cannot be checked while a graph is being captured; "
                "take a step before capturing"
            )
        _refuse_an_unknown_gpu(device)
        super().build(job, builds)
        launch = TritonKernels(self.source).launch
        for build in builds:
            for form in range(3 if arguments_of(build.program, device, "input") else 2):
                expected = list(_launched(_in_torch, job, build, form))
                _compare(_launched(launch, job, build, form), expected)
        # A matrix operation magnifies rounding errors beyond any tolerance.
        if job.rule.reach is not Reach.MATRIX and not job.facts.sparse:
            foreach = eager_implementation(job.rule, "foreach").name
            try:
                expected = list(_stepped(foreach, job))
            except ValueError:  # The spec takes no parameter of this shape.
                expected = []
            if expected:
                _compare(_stepped("native", job), expected)
        _passed.update((build.program, device) for build in builds)


def _refuse_an_unknown_gpu(device: torch.device) -> None:
    if device.type != "cuda":
        return
    major, minor = capability = torch.cuda.get_device_capability(device)
    if capability > _HOPPER and capability not in _KNOWN_AFTER_HOPPER:
        raise Unbuildable(
            f"Triton may not know this GPU, an sm_{major}{minor}; if yours does, "
            'pass implementation="native"'
        )


class _Result(NamedTuple):
    name: str
    values: Tensor
    storage: Storage


def _compare(results: Iterator[_Result], expected: list[_Result]) -> None:
    """Arithmetic that differs in its last bit rounds a rare element the other way."""
    for (name, ours, storage), (_, theirs, _) in zip(results, expected, strict=True):
        last_place = 0.5 if storage.blockwise else 2 * torch.finfo(storage.dtype).eps
        same, near = (
            ours.isclose(theirs, _NOISE + allowed, _NOISE, equal_nan=True)
            for allowed in (0, last_place)
        )
        if not near.all() or same.count_nonzero() < 0.99 * same.numel():
            raise Unbuildable(
                f"a Triton kernel failed its check on {ours.device}: {name} differs from "
                f"torch's in {int((~same).sum())} of {same.numel()} elements"
            )


class _Samples:
    """The same tensors each time, and none from torch's own generator."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.generator = device, torch.Generator().manual_seed(0)
        self.margins: list[Tensor] = []

    def values(self, size: int) -> Tensor:
        """A row for each tensor, of magnitudes near 1 that differ from block to block."""
        x = torch.empty(_COUNT, size, dtype=torch.float64, device="cpu")
        x = x.uniform_(0.5, 1.5, generator=self.generator)
        x *= 1 + torch.arange(size, device="cpu") // 256 % 3
        x[1:, ::3] *= -1
        return x.to(self.device)

    def placed(self, values: Tensor, dtype: torch.dtype, member: int) -> Tensor:
        """A copy between two margins, which no kernel may write."""
        memory = values.new_full((len(values) + 2 * _MARGIN,), 3, dtype=dtype)
        start = _MARGIN + (member == _COUNT - 1)
        before, middle, after = memory.tensor_split([start, start + len(values)])
        self.margins += before, after
        return middle.copy_(values)

    def operand(self, index: int, storage: Storage) -> Operand:
        data, extras = [], []
        for member, row in enumerate(self.values(_SIZE)):
            stored, extra = storage.encode(row, 0)
            data.append(self.placed(stored, storage.dtype, member))
            if extra is not None:
                dtype = storage.dtype if storage.rounding == "kahan" else extra.dtype
                extras.append(self.placed(extra, dtype, member))
        return Operand(index, storage, data, extras or None)

    def scalar(self, form: int, is_test: bool) -> Any:
        """A float; or one for each tensor, where a test holds only for the first."""
        values = self.values(1).abs() / 2
        if is_test:
            values[1:] = 0
        return values if form == 1 else float(values[0])

    def input(self, form: int, dtype: torch.dtype) -> Window:
        if form == 1:
            return Window(self.values(_SIZE // 11).to(dtype), 11, 30)
        return Window(self.values(_SIZE).to(torch.bfloat16 if form else dtype), 1, 1)

    def output(self, output: Output, dtype: torch.dtype) -> Window:
        if output.action is not Action.KEEP and output.dim is None:
            return Window(self.values(1), 0, 1)
        return Window(self.values(_SIZE).to(output.dtype or dtype), 1, 1)

    def surroundings(self) -> _Result:
        margins = torch.cat([margin.float() for margin in self.margins])
        return _Result("the memory around a tensor", margins, Storage(torch.float32))


def _in_torch(launch: Launch) -> None:
    if launch.stage.draws:  # Its function takes the words of a stream only as tensors.
        device = launch.job.batch.device
        scalars = [
            torch.as_tensor(x, dtype=torch.float64, device=device)
            for x in launch.scalars
        ]
        launch = launch._replace(scalars=scalars)
    TorchKernels(launch, packed=False).run()


def _launched(run: Kernels, job: Job, build: Build, form: int) -> Iterator[_Result]:
    """What one stage gives. Each `form` passes its scalars and inputs another way."""
    (stage, storages, program), dtype = build, job.batch.dtype
    samples = _Samples(job.batch.device)
    operands = [samples.operand(index, x) for index, x in enumerate(storages) if x]
    keys = (samples.values(1).abs().view(-1) * 2**40).long()
    job = job.adapted_to(
        operands, sizes=[_SIZE] * _COUNT, tensors=[], skip=None, random_keys=keys
    )
    scalars = [
        samples.scalar(form, name.endswith("_test"))
        for name in arguments_of(program, samples.device, "scalar")
    ]
    inputs = [
        samples.input(form, dtype)
        for _ in arguments_of(program, samples.device, "input")
    ]
    windows = [
        samples.output(x, dtype) if x.is_wanted(job.scalars.switches) else None
        for x in (() if stage.stores else stage.outputs)
    ]
    run(Launch(job, stage, scalars, inputs, windows))
    names = [
        "the parameter",
        "the gradient",
        *(repr(x.key) for x in job.rule.like_param),
        *map(repr, job.rule.inputs.tensors if job.rule.inputs else ()),
    ]
    for x in operands:
        values = [x.load(member, 0, _SIZE, dtype) for member in range(_COUNT)]
        yield _Result(names[x.index], torch.cat(values), x.storage)
    for rows, _, _ in filter(None, windows):
        yield _Result(f"a result of stage {stage.index}", rows, Storage(rows.dtype))
    yield samples.surroundings()


def _stepped(implementation: str, job: Job) -> Iterator[_Result]:
    """What a first step gives, under a copy of the job's group."""
    rule, samples, ndim = job.rule, _Samples(job.batch.device), len(job.facts.shape)
    shape = (_ROWS, *[1] * (ndim - 2), _COLUMNS) if ndim > 1 else (_SIZE,)
    params, grads = (
        [
            x.view(shape)
            for x in samples.operand(i, Storage(job.operand(i).storage.dtype)).data
        ]
        for i in (PARAM, GRAD)
    )
    # A step overwrites the shared numbers in a group.
    group = {
        k: x.clone() if isinstance(x, Tensor) else x for k, x in job.step.group.items()
    }
    group["params"] = params
    for key in (f"<{key}>" for key in (rule.inputs.tensors if rule.inputs else ())):
        if key in group:
            group[key] = [grad.abs() for grad in grads]
    state: dict[Tensor, Any] = collections.defaultdict(dict)
    request = GroupRequest(group, params, grads, range(_COUNT))
    Engine(rule, Preference(implementation)).step([group], [request], state)
    for p in params:
        entry, storage = state[p], rule.formats.for_parameter(p, group)
        weights = storage.decode(p, entry.get(storage.extra_key("")), job.batch.dtype)
        yield _Result("a stepped parameter", weights, storage)
        for info in (x for x in rule.like_param if x.key in entry):
            kept: Any = rule.formats.of_tensor(info, entry[info.key], group)
            values = kept.values(info.key, entry, UNSHARDED).to(job.batch.dtype)
            yield _Result(f"a stepped {info.key!r}", values, kept)
    yield samples.surroundings()
