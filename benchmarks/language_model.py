"""A small transformer that learns the text of Python's own help topics, byte by byte.

It is apart from the race's task on purpose: docs/memory.md has this very model's losses.
"""

import math
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import nn

WIDTH, CONTEXT, BATCH = 64, 48, 16


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.bytes, self.places = nn.Embedding(128, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(
                WIDTH, 2, 4 * WIDTH, dropout=0, batch_first=True, norm_first=True
            )
            for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 128))

    def forward(self, windows: torch.Tensor) -> torch.Tensor:
        x = self.bytes(windows[:, :-1]) + self.places.weight
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT, dtype=x.dtype)
        for layer in self.layers:
            x = layer(x, mask, is_causal=True)
        return nn.functional.cross_entropy(
            self.head(x).float().flatten(0, 1), windows[:, 1:].flatten()
        )


def corpus() -> tuple[torch.Tensor, torch.Tensor]:
    """Windows to train on, and others, from every twentieth stretch, to test on."""
    text = " ".join(" ".join(topics.values()).split()).encode("ascii", "ignore")
    windows = torch.tensor(list(text)).unfold(0, CONTEXT + 1, CONTEXT + 1)
    held_out = torch.arange(len(windows)) % 20 == 0
    return windows[~held_out], windows[held_out]


def train(make: Callable[..., Any], dtype: torch.dtype, seed: int, steps: int) -> float:
    """The held-out loss after `steps`, with a warm-up and a cosine schedule."""
    torch.manual_seed(seed)
    model, (training, held_out) = Transformer().to(dtype), corpus()
    batches = torch.randint(len(training), (steps, BATCH))
    optimizer = make(
        model.parameters(), lr=1e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.1
    )
    for step, batch in enumerate(batches):
        rate = (
            1e-3 * min(1, (step + 1) / 20) * (1 + math.cos(math.pi * step / steps)) / 2
        )
        for group in optimizer.param_groups:
            group["lr"] = (
                group["lr"].fill_(rate) if torch.is_tensor(group["lr"]) else rate
            )
        optimizer.zero_grad()
        model(training[batch]).backward()
        optimizer.step()
    with torch.no_grad():
        return float(model.float()(held_out))
