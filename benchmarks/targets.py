"""Whole steps, as ratios to their peers, alternated in one process."""

import argparse
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

import optgen.optim as optim
from benchmarks.rivals import report, timm_module
from optgen.measuring.contest import machine
from optgen.measuring.models import MODELS
from optgen.measuring.timing import alternate, parameters

MATRICES = {
    "large": [(1024, 1024), (1024, 4096), (4096, 1024)],
    "small": [(64, 64), (64, 256)] * 48,
}
Targets = dict[str, float | None]


def compare(
    name: str,
    implementation: str | None,
    title: str,
    peers: list[Callable[..., Any]],
    targets: Targets,
) -> None:
    """Ours against the fastest of `peers`, on each model in `targets`."""
    for model, target in targets.items():
        params = parameters((MODELS | MATRICES)[model])
        steps = {str(index): peer(params).step for index, peer in enumerate(peers)}
        times = alternate(
            steps
            | {"ours": optim.get(name)(params, implementation=implementation).step}
        )
        ours = times.pop("ours")
        report(
            f"{name} {implementation or 'default'}",
            title,
            model,
            ours,
            min(times.values()),
            target,
        )


def adamw() -> None:
    fused, foreach, single = (
        [functools.partial(torch.optim.AdamW, **option)]
        for option in ({"fused": True}, {"foreach": True}, {"foreach": False})
    )
    compare(
        "AdamW",
        None,
        "torch fused",
        fused,
        {"mlp": 0.8, "lora": 0.7, "resnet50": 1.0, "gpt2": 1.0},
    )
    compare(
        "AdamW",
        "fused",
        "torch fused",
        fused,
        {"mlp": None, "lora": 1.1, "resnet50": 1.1, "gpt2": 1.1},
    )
    compare(
        "AdamW",
        "foreach",
        "torch foreach",
        foreach,
        {"mlp": None, "lora": 1.1, "resnet50": 0.7, "gpt2": 0.7},
    )
    compare(
        "AdamW",
        "single",
        "torch single",
        single,
        {"mlp": None, "lora": 1.1, "resnet50": 1.1},
    )


def fused() -> None:
    for name in ("RMSprop", "Adadelta"):
        compare(
            name,
            "fused",
            "torch default",
            [getattr(torch.optim, name)],
            {"resnet50": 0.6, "gpt2": 0.6},
        )


def others() -> None:
    import lion_pytorch
    from lion_pytorch.foreach import Lion as ForeachLion

    classes = {
        name: [getattr(torch.optim, name)]
        for name in ("RMSprop", "Adadelta", "RAdam", "Adafactor")
    }
    classes["RMSpropTF"] = [timm_module("rmsprop_tf").RMSpropTF]
    classes["Lion"] = [lion_pytorch.Lion, ForeachLion]
    classes["Lamb"] = [timm_module("lamb").Lamb]
    for name, peers in classes.items():
        if "foreach" in inspect.signature(peers[0]).parameters:
            peers = [
                functools.partial(peers[0], foreach=foreach)
                for foreach in (False, True)
            ]
        compare(
            name, None, "peer's fastest loop", peers, {"lora": 0.5, "resnet50": 0.5}
        )


def low_memory() -> None:
    """AdamW's default step in each format, over torch's fused step in float32."""
    narrow, wide = torch.bfloat16, parameters(MODELS["gpt2"])
    theirs = torch.optim.AdamW(wide, fused=True)
    for title, dtype, keywords, target in (
        ("bfloat16", narrow, {}, 0.85),
        ("stochastic", narrow, {"rounding": "stochastic"}, 0.85),
        ("float16", torch.float16, {}, 0.85),
        ("master", narrow, {"rounding": "master"}, 1.0),
        ("Kahan", narrow, {"rounding": "kahan"}, 1.1),
        ("int8 states", torch.float32, {"state_dtype": torch.int8}, 1.3),
    ):
        ours = optim.AdamW(parameters(MODELS["gpt2"], dtype), **keywords)
        times = alternate({"ours": ours.step, "theirs": theirs.step})
        report(f"AdamW {title}", "torch fused", "gpt2", *times.values(), target)


def tensor_lr() -> None:
    params, lr = parameters(MODELS["mlp"]), torch.tensor(1e-3)
    ours, theirs = optim.AdamW(params, lr), torch.optim.AdamW(params, lr, fused=True)
    times = alternate({"ours": ours.step, "theirs": theirs.step})
    report("AdamW with a tensor lr", "torch fused", "mlp", *times.values(), 1.0)


def muon() -> None:
    compare("Muon", None, "torch", [torch.optim.Muon], dict.fromkeys(MATRICES, 1.0))


if __name__ == "__main__":
    sections = {
        section.__name__: section
        for section in (adamw, fused, others, low_memory, tensor_lr, muon)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"some of {', '.join(sections)}")
    chosen = parser.parse_args().sections or sections
    print(machine())
    for title in chosen:
        sections[title]()
