"""Trains a network to tell three spirals apart: with torch's AdamW, ours, and a new spec."""

import argparse
import functools

import torch
from nesterov_adamw import NesterovAdamW
from torch import nn

import optgen.optim


def spirals(count=600):
    labels = torch.arange(count) % 3
    radius = torch.rand(count)
    angle = 5 * radius + 2.094 * labels + 0.25 * torch.randn(count)
    return torch.stack([radius * angle.sin(), radius * angle.cos()], dim=1), labels


def train(make_optimizer, steps=200):
    torch.manual_seed(0)
    points, labels = spirals()
    model = nn.Sequential(
        nn.Linear(2, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 3)
    )
    optimizer = make_optimizer(model.parameters(), lr=1e-2)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=steps)
    for _ in range(steps):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(points), labels)
        loss.backward()
        optimizer.step()
        scheduler.step()
    return loss.item()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--implementation", default="fused")
    chosen = {"implementation": parser.parse_args().implementation}
    for title, make in {
        "torch.optim.AdamW": torch.optim.AdamW,
        "optgen.optim.AdamW": functools.partial(optgen.optim.AdamW, **chosen),
        "NesterovAdamW": functools.partial(NesterovAdamW.build(), **chosen),
    }.items():
        print(f"{title:20} final loss {train(make):.5f}")
