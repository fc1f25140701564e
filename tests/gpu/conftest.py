import pytest

from tests.support import DEVICES


@pytest.fixture
def triton_on_cpu(monkeypatch):
    pytest.importorskip("triton")
    pytest.importorskip("numpy", reason="Triton's interpreter needs NumPy")
    monkeypatch.setenv("OPTGEN_CPU_KERNELS", "triton")


@pytest.fixture(params=DEVICES)
def triton_device(request):
    """Where `implementation="native"` is Triton: interpreted, or on a GPU."""
    if request.param == "cpu":
        request.getfixturevalue("triton_on_cpu")
    return request.param
