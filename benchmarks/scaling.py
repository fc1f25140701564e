"""How the default AdamW scales, how long its first step takes, and what a step allocates."""

import os
import subprocess
import sys
import tempfile

import torch

from optgen.measuring.contest import machine
from optgen.measuring.memory import peak_bytes
from optgen.measuring.models import MODELS
from optgen.measuring.timing import alternate, parameters
from optgen.optim import AdamW

_FIRST_STEP = """
import sys, optgen.optim
from optgen.measuring.models import MODELS
from optgen.measuring.timing import parameters, seconds
optimizer = optgen.optim.get(sys.argv[1])(parameters(MODELS[sys.argv[2]]))
print(f"{seconds(optimizer.step):.2f}")
"""


def first_step(name: str, model: str) -> str:
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, "-c", _FIRST_STEP, name, model]
        return subprocess.check_output(
            command, env=os.environ | {"OPTGEN_CACHE_DIR": cache}, text=True
        ).strip()


def tenfold(title: str, shape: tuple[int, ...], count: int, dtype: torch.dtype) -> None:
    params = parameters([shape] * 10 * count, dtype)
    times = alternate(
        {"few": AdamW(params[:count]).step, "many": AdamW(params).step}, 5
    )
    print(
        f"{title}: {times['few'] * 1e3:.1f} ms, {times['many'] * 1e3:.1f} ms; {times['many'] / times['few']:.1f} times"
    )


def main() -> None:
    print(machine())
    for name, model in (
        ("AdamW", "mlp"),
        ("AdamW", "resnet50"),
        ("AdamW", "gpt2"),
        ("Adafactor", "resnet50"),
    ):
        print(
            f"first step with a cold cache, {name} on {model}: {first_step(name, model)} s"
        )
    params = parameters(MODELS["gpt2"])
    for implementation in ("foreach", "fused", "native"):
        step = AdamW(params, implementation=implementation).step
        step()
        print(
            f"allocated by a {implementation} step on gpt2: {peak_bytes(step) / 1e6:.1f} MB"
        )
    del params, step
    tenfold("1,000 and 10,000 tensors of 4,096 elements", (4096,), 1000, torch.float32)
    tenfold("100M and 1B elements, in bfloat16", (10_000_000,), 10, torch.bfloat16)


if __name__ == "__main__":
    main()
