import gc
import os
import zlib
from collections import Counter
from pathlib import Path

import pytest
import torch

from tests.integration.pair import Pair
from tests.support import THINNED, WIDE

# Kernels built by the tests stay out of the user's own cache.
os.environ.setdefault(
    "OPTGEN_CACHE_DIR", str(Path(__file__).parent.parent / "build" / "kernels")
)
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
    # Inductor's pool would import torch again, for cores that the other workers have.
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")


def pytest_configure(config):
    config.addinivalue_line("markers", "inductor: fused really compiles in this test")
    config.addinivalue_line("markers", "wide: part of `make test-all` only")
    config.addinivalue_line("markers", "one_in(n): `make test` runs every nth case")
    if os.environ.get("OPTGEN_REQUIRE_GPU") and not torch.cuda.is_available():
        raise pytest.UsageError("these tests need a CUDA GPU, and there is none")


def _is_thinned_out(item, seen):
    """Keeps one case in five, and other ones for each class and each test."""
    given = getattr(getattr(item, "callspec", None), "params", {})
    name = given.get("name")
    if name not in THINNED or item.path.parent.name == "catalogue":
        return False
    seen[key := (item.function, name, given.get("device"))] += 1
    start = zlib.crc32(item.originalname.encode()) + THINNED.index(name)
    return (start + seen[key]) % 5 != 0


def pytest_collection_modifyitems(config, items):
    if WIDE:
        return
    seen, kept, left_out = Counter(), [], []
    for item in items:
        sample = item.get_closest_marker("one_in")
        passed_over = sample and seen[item.function] % sample.args[0]
        seen[item.function] += 1
        wide = (
            passed_over
            or item.get_closest_marker("wide")
            or _is_thinned_out(item, seen)
        )
        (left_out if wide else kept).append(item)
    config.hook.pytest_deselected(items=left_out)
    items[:] = kept


def pytest_collection_finish():
    gc.freeze()  # What is loaded stays, so `gc.collect()` need not go through it.


@pytest.fixture
def triton_on_cpu(monkeypatch):
    pytest.importorskip("triton")
    pytest.importorskip("numpy", reason="Triton's interpreter needs NumPy")
    monkeypatch.setenv("OPTGEN_CPU_KERNELS", "triton")


@pytest.fixture(scope="session")
def pair():
    ranks = Pair()
    yield ranks
    ranks.stop()


@pytest.fixture(autouse=True)
def _isolated(request):
    """Seeds torch, and runs fused's graphs uncompiled unless the test asks for Inductor."""
    torch.manual_seed(0)
    compiled = request.node.get_closest_marker("inductor")
    with torch.compiler.set_stance("default" if compiled else "force_eager"):
        yield
    torch.set_default_dtype(torch.float32)
