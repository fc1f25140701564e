"""The head of the reports that `make test-gpu` and `make bench-gpu` write."""

import datetime
import os
import platform
import subprocess

import torch

import optgen


def _driver() -> str:
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        return subprocess.check_output(query, text=True, timeout=10).split()[0]
    except (OSError, subprocess.SubprocessError, IndexError):
        return "unknown"


def heading(title: str, device: str) -> str:
    """Names the card and the versions, and nothing else of the machine."""
    try:
        from triton import __version__ as triton_version
    except ImportError:
        triton_version = "absent"
    card = "**No GPU**: this ran on the CPU"
    if device == "cuda":
        gpu = torch.cuda.get_device_properties(0)
        card = (
            f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB, "
            f"driver {_driver()}, CUDA {torch.version.cuda}"
        )
    return (
        f"# {title}, {datetime.date.today()}\n\n- {card}\n"
        f"- optgen {optgen.__version__}, torch {torch.__version__}, "
        f"Triton {triton_version}, Python {platform.python_version()}\n"
        f"- {platform.system()} on {platform.machine()}, {os.cpu_count()} cores\n"
    )
