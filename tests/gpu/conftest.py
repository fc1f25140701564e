import pytest

from tests.support import DEVICES


@pytest.fixture(params=DEVICES)
def triton_device(request):
    """Where `implementation="native"` is Triton: interpreted, or on a GPU."""
    if request.param == "cpu":
        request.getfixturevalue("triton_on_cpu")
    return request.param
