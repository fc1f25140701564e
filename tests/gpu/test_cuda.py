"""What only a GPU can show, the most telling first. test_triton.py has the kernels' edges.

The cases on the CPU are a rehearsal: their tensors are small, and they capture nothing.
"""

import contextlib
import gc
import itertools

import pytest
import torch
from filelock import FileLock

from optgen.checking.agreement import DTYPES
from optgen.measuring.models import MODELS
from optgen.measuring.timing import parameters
from tests.agreement import disagreement
from tests.gpu.support import (
    BETAS_DECIDE_A_STATE,
    MEMORY_SETTINGS,
    SETTINGS,
    assert_same,
    busy_settings,
)
from tests.support import (
    ROOT,
    SPECS,
    algorithm,
    fed_step,
    make,
    optimizer_class,
    params_of,
    random_tensors,
    set_gradients,
    shapes_for,
    take_steps,
)

pytestmark = [
    pytest.mark.one_in(1000),
    pytest.mark.inductor,
    pytest.mark.filterwarnings("ignore:.*has no effect"),
]
TELLING = ["SGD", "AdamW", "Adafactor", "Muon", "Prodigy", "Lamb", "NAdam"]
NAMES = TELLING + [name for name in SPECS if name not in TELLING]
IMPLEMENTATIONS = ("native", "foreach", "fused", "single")


def needs_the_host(name):
    return optimizer_class(name).rule.sparse == "only" or algorithm(name).decomposes


def small(name, device, setting="float32", **keywords):
    if "capturable" in keywords and needs_the_host(name):
        pytest.skip("sparse gradients and decompositions need the host")
    dtype, options = SETTINGS[setting]
    shapes = shapes_for(name, [(66, 64), (66, 64), (7,)])
    params = random_tensors(shapes, 0, dtype, device)
    return make(name, params, **busy_settings(name) | options | keywords)


def capturable_cases():
    """Each spec in foreach and Triton; some in the others, and with each memory setting."""
    cases = [(name, x, "float32") for name in TELLING for x in IMPLEMENTATIONS]
    cases += [("AdamW", x, y) for y in MEMORY_SETTINGS for x in (None, "foreach")]
    others = NAMES[len(TELLING) :]
    cases += [(name, x, "float32") for name in others for x in IMPLEMENTATIONS[:2]]
    return pytest.mark.parametrize("name, implementation, setting", cases)


@pytest.mark.parametrize(
    "name, setting",
    [(name, setting) for name in TELLING for setting in MEMORY_SETTINGS]
    + list(zip(NAMES[len(TELLING) :], itertools.cycle(MEMORY_SETTINGS))),
)
def test_tritons_kernels_pass_their_check_and_are_the_default(
    name, setting, triton_device
):
    optimizer = small(name, triton_device, setting)
    take_steps(optimizer, range(2))
    assert {route.implementation for route in optimizer.routes().values()} == {"native"}


@pytest.mark.parametrize(
    "implementation, setting", [(x, y) for x in IMPLEMENTATIONS[:3] for y in SETTINGS]
)
def test_a_whole_model_gets_the_bits_that_single_gives(
    implementation, setting, triton_device
):
    """With powers of two as factors, only a race or a store's rounding could differ."""
    dtype, options = SETTINGS[setting]
    shapes = MODELS["resnet50" if triton_device == "cuda" else "mlp"]
    results = []
    for each in (implementation, "single"):
        torch.manual_seed(0)
        params = parameters(shapes, dtype, triton_device)
        optimizer = make(
            "SGD", params, lr=2**-6, momentum=0.5, implementation=each, **options
        )
        for _ in range(3):
            optimizer.step()
        results.append(optimizer)
    assert_same(*results, rtol=0, atol=0)


def capture(step, device):
    """A function that replays `step`."""
    if device == "cpu":
        return step
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return graph.replay


@capturable_cases()
def test_replays_follow_a_changing_lr_and_betas(
    name, implementation, setting, triton_device
):
    captured, eager = (
        small(
            name, triton_device, setting, implementation=implementation, capturable=True
        )
        for _ in range(2)
    )
    changing = []
    for optimizer in (captured, eager):
        group = optimizer.param_groups[0]
        keys = ["lr"] if name in BETAS_DECIDE_A_STATE else ["lr", "betas"]
        for key in filter(group.get, keys):
            changing.append(value := torch.tensor(group[key], device=triton_device))
            group[key] = tuple(value) if value.ndim else value
        take_steps(optimizer, range(2))
    set_gradients(captured, 2)  # At new addresses, as after a captured backward pass.
    replay = capture(lambda: fed_step(captured), triton_device)
    for seed in range(2, 5):
        for value in changing:
            value.mul_(0.9)
        take_steps(eager, range(seed, seed + 1))
        for ours, theirs in zip(params_of(captured), params_of(eager), strict=True):
            ours.grad.copy_(theirs.grad)
        replay()
    assert_same(captured, eager)


@contextlib.contextmanager
def room_for(gibibytes, device):
    """On the GPU, which one worker at a time may fill."""
    with FileLock(ROOT / "build" / "gpu-memory.lock"):
        torch.cuda.empty_cache()
        if device == "cuda" and torch.cuda.mem_get_info()[0] < gibibytes << 30:
            pytest.skip(f"it needs {gibibytes} GiB of free GPU memory")
        try:
            yield
        finally:
            gc.collect()
            torch.cuda.empty_cache()


@pytest.mark.parametrize(
    "name, implementation, setting, gibibytes",
    [
        ("SGD", "native", "float16-int8", 20),
        ("SGD", "foreach", "stochastic", 24),
        ("Adafactor", "native", "stochastic", 32),
        ("SGD", "fused", "stochastic", 20),
    ],
)
def test_offsets_beyond_32_bits(
    name, implementation, setting, gibibytes, triton_device
):
    """All rows are alike, so each must step as those of a small matrix do."""
    dtype, options = SETTINGS[setting]
    options = options | ({"momentum": 0.5} if name == "SGD" else {})

    def extremes(rows, implementation):
        p = torch.ones(rows, 4099, dtype=dtype, device=triton_device)
        p.grad = torch.ones_like(p)
        p.grad[:, ::3] = -2
        optimizer = make(name, [p], lr=0.125, implementation=implementation, **options)
        for _ in range(2):
            optimizer.step()
        return p.amin(0), p.amax(0)

    rows = 2**19 + 1 if triton_device == "cuda" else 2
    with room_for(gibibytes, triton_device):
        found = extremes(rows, implementation)
    torch.testing.assert_close(found, extremes(2, "single"))


@pytest.fixture
def mesh(triton_device, tmp_path, monkeypatch):
    """Of one rank, on the loopback interface."""
    from torch.distributed.tensor import init_device_mesh

    backend = "nccl" if triton_device == "cuda" else "gloo"
    monkeypatch.setenv(f"{backend.upper()}_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group(
        backend, f"file://{tmp_path}/store", rank=0, world_size=1
    )
    try:
        yield init_device_mesh(triton_device, (1,))
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize(
    "name, implementation, setting",
    [("Lamb", "native", "float32"), ("AdamW", None, "kahan"), ("AdamW", None, "int8")]
    + [(name, x, "float32") for name in TELLING[1:5] for x in IMPLEMENTATIONS[:2]],
)
def test_shards_step_as_whole_tensors_do(name, implementation, setting, mesh):
    from torch.distributed.tensor import Shard, distribute_tensor

    def shard(x):
        return distribute_tensor(x.clone(), mesh, [Shard(0)])

    whole = small(name, mesh.device_type, setting, implementation=implementation)
    keywords = busy_settings(name) | SETTINGS[setting][1]
    shards = list(map(shard, params_of(whole)))
    sharded = make(name, shards, implementation=implementation, **keywords)
    for seed in range(2):
        take_steps(whole, range(seed, seed + 1))
        for ours, theirs in zip(shards, params_of(whole), strict=True):
            ours.grad = shard(theirs.grad)
        fed_step(sharded)
    torch.testing.assert_close([x.full_tensor() for x in shards], params_of(whole))


@contextlib.contextmanager
def waits_refused(device):
    set_mode = torch.cuda.set_sync_debug_mode if device == "cuda" else str
    set_mode("error")
    try:
        yield
    finally:
        set_mode("default")


@capturable_cases()
def test_a_step_does_not_wait_for_the_gpu(name, implementation, setting, triton_device):
    for capturable in (False, True):
        keywords = {"implementation": implementation, "capturable": capturable}
        optimizer = small(name, triton_device, setting, **keywords)
        take_steps(optimizer, range(2))
        set_gradients(optimizer, 2)
        with waits_refused(triton_device):
            fed_step(optimizer)


@pytest.mark.parametrize("capturable", [True, False])
@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_grad_scaler_unscales_and_skips_an_overflow(
    implementation, capturable, triton_device
):
    scaled, plain = (
        small(
            "AdamW", triton_device, implementation=implementation, capturable=capturable
        )
        for _ in range(2)
    )
    scaler = torch.amp.GradScaler(triton_device)
    for seed in range(3):
        set_gradients(scaled, seed)
        for p in params_of(scaled):
            p.grad = scaler.scale(p.grad)
        if seed == 1:
            params_of(scaled)[0].grad[0, 0] = torch.inf
        else:
            take_steps(plain, range(seed, seed + 1))
        scaler.step(scaled)
        scaler.update()
    assert_same(scaled, plain)


@pytest.mark.parametrize("name", NAMES)
def test_single_and_foreach_agree_with_the_reference(name, triton_device):
    cls, settings = optimizer_class(name), busy_settings(name)
    variants = {x: {"implementation": x} for x in ("single", "foreach")}
    if not needs_the_host(name):
        variants["capturable"] = variants["foreach"] | {"capturable": True}
    for dtype in DTYPES[1:]:
        found = disagreement(
            SPECS[name], cls, settings, variants, dtype, triton_device, steps=3
        )
        assert all(each.agrees for each in found.values()), (dtype, found)
