"""Each elementwise optimizer against a C loop that only moves the same bytes."""

import argparse
import ctypes
import functools
from collections.abc import Callable
from typing import Any

import torch

import optgen.optim as optim
from benchmarks.rivals import report
from optgen.measuring.contest import machine, ready
from optgen.measuring.models import MODELS
from optgen.measuring.timing import alternate, parameters
from optgen.optim._runtime.native_c.building import compiler_command, load_library

_LOOP = """
void move(long n, float **x, float zero) {{
    #pragma omp parallel for simd schedule(simd: static)
    for (long i = 0; i < n; i++) {{
        const float sum = zero * ({reads});
        {writes}
    }}
}}
"""


def byte_mover(numel: int, read_only: int, written: int) -> Callable[[], object]:
    """One flat array for each operand, and no Python between tensors: the best case."""
    count = read_only + written
    # Apart by an odd number of cache lines, so that the arrays do not evict each other.
    arrays = [torch.ones(numel + 272 * k)[272 * k :] for k in range(count)]
    source = _LOOP.format(
        reads=" + ".join(f"x{k}[i]" for k in range(read_only)),
        writes=" ".join(f"x{k}[i] += sum;" for k in range(read_only, count)),
    ).replace("float **x", ", ".join(f"float *restrict x{k}" for k in range(count)))
    move = load_library((*compiler_command(), "-fopenmp"), source).move
    return lambda: move(
        ctypes.c_long(numel),
        *(ctypes.c_void_p(a.data_ptr()) for a in arrays),
        ctypes.c_float(0),
    )


def traffic(optimizer: Any, p: torch.Tensor) -> tuple[int, int]:
    """How many tensors like the parameter a step only reads, and how many it writes."""
    rule = optimizer.rule
    present = {0, 1} | {
        slot
        for slot, info in enumerate(rule.like_param, 2)
        if info.key in optimizer.state[p]
    }
    written = {output.operand for output in rule.stages.each[0].outputs} & present
    return len(present.intersection(rule.stages.each[0].reads) - written), len(written)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--models", default="resnet50,gpt2")
    options = parser.parse_args()
    rules = {name: cls.rule for name, cls in optim.OPTIMIZERS.items()}
    # One that takes inputs reads them in some steps only, so its bytes are no fixed number.
    names = options.names or [
        n
        for n, rule in rules.items()
        if rule.reach == "element" and rule.sparse != "only" and not rule.inputs
    ]
    print(machine())
    for model in options.models.split(","):
        params = parameters(MODELS[model])
        mover = functools.lru_cache(maxsize=2)(
            functools.partial(byte_mover, sum(p.numel() for p in params))
        )
        for name in names:
            optimizer = ready(optim.get(name)(params, lr=1e-3))
            optimizer.step()
            reads, writes = traffic(optimizer, params[0])
            times = alternate({"ours": optimizer.step, "loop": mover(reads, writes)})
            report(
                name,
                f"{reads + writes} reads, {writes} writes",
                model,
                times["ours"],
                times["loop"],
                1.15,
            )


if __name__ == "__main__":
    main()
