"""Whole steps, as ratios to their peers, alternated in one process."""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import swa_utils

import optgen.optim as optim
from benchmarks import rivals
from benchmarks.rivals import Stepper, report, stepper, timm_module
from optgen.measuring.contest import machine
from optgen.measuring.models import MODELS
from optgen.measuring.timing import alternate, parameters
from optgen.specs import AdamW, clip_global_norm, ema

Targets = dict[str, float | None]
HALF: Targets = {"lora": 0.5, "resnet50": 0.5}


def race(
    name: str, ours: Stepper, title: str, peers: list[Stepper], targets: Targets
) -> None:
    """Ours against the fastest of `peers`, on each model in `targets`."""
    for model, target in targets.items():
        params = parameters(MODELS[model])
        steps = {str(index): peer(params) for index, peer in enumerate(peers)}
        times = alternate(steps | {"ours": ours(params)})
        report(name, title, model, times.pop("ours"), min(times.values()), target)


def compare(
    name: str,
    implementation: str | None,
    title: str,
    peers: list[Callable[..., Any]],
    targets: Targets,
) -> None:
    """A race of classes that step with no input."""
    ours = stepper(optim.get(name), implementation=implementation)
    theirs = [stepper(peer) for peer in peers]
    race(f"{name} {implementation or 'default'}", ours, title, theirs, targets)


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
        loops = [loop for peer in peers for loop in rivals.loops(peer)]
        compare(name, None, "peer's fastest loop", loops, HALF)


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


def patches() -> None:
    """What a loop does around AdamW's step, as patches and with torch's own tools."""

    def clipped(params: list[Tensor]) -> Callable[[], object]:
        step = torch.optim.AdamW(params, fused=True).step
        return lambda: (torch.nn.utils.clip_grad_norm_(params, 1.0), step())

    def averaged(params: list[Tensor]) -> Callable[[], object]:
        step, update = clipped(params), swa_utils.get_ema_multi_avg_fn(0.999)
        averages = [p.detach().clone() for p in params]
        return lambda: (step(), update(averages, params, 1))

    ours = stepper(AdamW.patched(clip_global_norm).build())
    race(
        "AdamW, clip", ours, "torch fused, clip", [clipped], {"lora": 0.6, "gpt2": 0.8}
    )
    ours = stepper(AdamW.patched(clip_global_norm, ema).build())
    race("AdamW, clip, ema", ours, "torch fused, clip, ema", [averaged], {"gpt2": 0.8})


def recent() -> None:
    """Both sides get the same settings, and the same ready-made inputs."""
    import momo
    import pytorch_optimizer
    import schedulefree

    heavy_ball = {"lr": 1e-3, "momentum": 0.9}
    classes: dict[str, tuple[Any, dict[str, Any]]] = {
        "AdamP": (timm_module("adamp").AdamP, {}),
        "SGDP": (timm_module("sgdp").SGDP, heavy_ball),
        "NAdamW": (timm_module("nadamw").NAdamW, {}),
        "SGDW": (timm_module("sgdw").SGDW, heavy_ball),
        "AdafactorBigVision": (timm_module("adafactor_bv").AdafactorBigVision, {}),
        "Signum": (pytorch_optimizer.SignSGD, {}),
        "RAdamScheduleFree": (schedulefree.RAdamScheduleFree, {}),
        "SophiaH": (pytorch_optimizer.SophiaH, {}),
        "Adahessian": (rivals.adahessian, {}),
        "MoMo": (momo.Momo, {}),
        "SGLD": (rivals.NoisySGD, {}),
    }
    for name, (peer, settings) in classes.items():
        cls = optim.get(name)
        inputs = cls.rule.inputs.keys if cls.rule.inputs else ()
        peers = [stepper(each, inputs, **settings) for each in rivals.loops(peer)]
        ours = stepper(cls, inputs, **settings)
        race(f"{name} default", ours, "peer's fastest loop", peers, HALF)


if __name__ == "__main__":
    sections = {
        section.__name__: section
        for section in (
            adamw,
            fused,
            others,
            low_memory,
            tensor_lr,
            patches,
            recent,
        )
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"some of {', '.join(sections)}")
    chosen = parser.parse_args().sections or sections
    print(machine())
    for title in chosen:
        sections[title]()
