from tests.gpu.conftest import triton_on_cpu  # noqa: F401
