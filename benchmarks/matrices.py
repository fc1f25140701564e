"""The matrix methods on transformer blocks, as ratios to their peers."""

import argparse
from collections.abc import Callable
from typing import Any
from unittest import mock

import pytorch_optimizer
import torch
from torch import Tensor

import optgen.optim as optim
from benchmarks.rivals import Stepper, loops, report, stepper, timm_module
from optgen.measuring.contest import machine
from optgen.measuring.timing import alternate, parameters

BLOCKS = {256: 4, 768: 1}
"""For each width, the number of blocks."""
ATTENTION, MLP = [(3, 1), (1, 1)], [(4, 1), (1, 4)]


def race(
    name: str,
    ours: Stepper,
    title: str,
    peers: list[Stepper],
    target: float,
    rounds: int = 9,
    block: list[tuple[int, int]] = ATTENTION + MLP,
) -> None:
    for width, count in BLOCKS.items():
        params = parameters(
            [(rows * width, columns * width) for rows, columns in block] * count
        )
        steps = {str(index): peer(params) for index, peer in enumerate(peers)}
        times = alternate(steps | {"ours": ours(params)}, rounds)
        report(
            name, title, f"{width} wide", times.pop("ours"), min(times.values()), target
        )


def in_groups(cls: Callable[..., Any], **keys: Any) -> Stepper:
    """For the classes that take some settings only as a group's keys."""
    return lambda params: cls([{"params": params, **keys}]).step


def with_float32_products(peer: Stepper) -> Stepper:
    """The peer with a float32 copy where it makes a bfloat16 one."""
    to = Tensor.to

    def to_float32(x: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
        is_narrowing = torch.bfloat16 in (*arguments, keywords.get("dtype"))
        return x.clone() if is_narrowing else to(x, *arguments, **keywords)

    widened = mock.patch.multiple(Tensor, bfloat16=Tensor.clone, to=to_float32)
    return lambda params: widened(peer(params))


def in_either_dtype(peers: list[Stepper]) -> list[Stepper]:
    # Without these instructions one step in bfloat16 takes minutes.
    has_instructions = torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return [*map(with_float32_products, peers), *peers * has_instructions]


def muon() -> None:
    peers = in_either_dtype([stepper(torch.optim.Muon)])
    race("Muon", stepper(optim.Muon), "torch's faster", peers, 0.9)


def gram() -> None:
    plain, ours = (
        stepper(optim.MuonAdamW, ns_dtype="float32", ns_gram=x) for x in (False, True)
    )
    race("Gram form, float32", ours, "our plain form", [plain], 0.7, block=MLP)


def normuon() -> None:
    peers = [in_groups(x, use_muon=True) for x in loops(pytorch_optimizer.NorMuon)]
    ours = stepper(optim.NorMuon)
    race("NorMuon", ours, "pytorch_optimizer", in_either_dtype(peers), 0.9)


def soap() -> None:
    peer = stepper(pytorch_optimizer.SOAP)
    race("SOAP", stepper(optim.SOAP), "pytorch_optimizer", [peer], 0.9, rounds=5)


def kron() -> None:
    peer = stepper(timm_module("kron").Kron)
    race("Kron", stepper(optim.Kron), "timm", [peer], 0.9, rounds=5)


def galore() -> None:
    keys = {"rank": 128, "update_proj_gap": 200, "scale": 0.25}
    peer = in_groups(pytorch_optimizer.GaLore, projection_type="std", **keys)
    race("GaLore", in_groups(optim.GaLore, **keys), "pytorch_optimizer", [peer], 0.8)


def shampoo() -> None:
    peer = stepper(pytorch_optimizer.Shampoo)
    race("Shampoo", stepper(optim.Shampoo), "pytorch_optimizer", [peer], 0.65, rounds=1)


if __name__ == "__main__":
    sections = {
        x.__name__: x for x in (muon, gram, normuon, soap, kron, galore, shampoo)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"some of {', '.join(sections)}")
    parser.add_argument("--width", type=int, choices=BLOCKS, help="this width alone")
    arguments = parser.parse_args()
    if arguments.width:
        BLOCKS = {arguments.width: BLOCKS[arguments.width]}
    print(machine())
    for title in arguments.sections or sections:
        sections[title]()
