import pytest
import torch


@pytest.fixture
def float64_scalars():
    """torch keeps ASGD's and NAdam's scalar states in the default dtype."""
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)
