"""The default task: a transformer learns Python's help topics, a character at a time."""

import platform
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional

from optgen.errors import OptgenError
from optgen.racing.task import Task

# With a longer context, luck decides when a run learns to attend, and seeds differ widely.
WIDTH, HEADS, LAYERS, CONTEXT, BATCH = 48, 2, 2, 16, 24
HELD_OUT_WINDOWS = 384
CHARACTERS = range(ord(" "), ord("~") + 1)


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.out = nn.Linear(WIDTH, WIDTH, bias=False)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH),
            nn.Linear(WIDTH, 2 * WIDTH, bias=False),
            nn.ReLU(),
            nn.Linear(2 * WIDTH, WIDTH, bias=False),
        )

    def forward(self, x: Tensor) -> Tensor:
        heads = self.qkv(self.attention_norm(x)).unflatten(-1, (3, HEADS, -1))
        q, k, v = heads.permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.characters = nn.Embedding(len(CHARACTERS), WIDTH)
        self.positions = nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, len(CHARACTERS))
        # At the size of the other weights, so that one rate suits them all.
        for table in (self.characters, self.positions):
            nn.init.normal_(table.weight, std=WIDTH**-0.5)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.characters(tokens) + self.positions.weight
        return self.head(self.norm(self.blocks(x)))


def paragraphs() -> list[str]:
    """Each once: topics quote one another, which would leak into the held-out text."""
    try:
        from pydoc_data.topics import topics
    except ImportError:
        raise OptgenError(
            "the task `text` reads pydoc_data, which was left out of this Python's "
            "standard library; install all of that, or choose another --task"
        ) from None
    parts = (part for key in sorted(topics) for part in topics[key].split("\n\n"))
    return list(dict.fromkeys(" ".join(part.split()) for part in parts))


def _tokens(parts: list[str]) -> Tensor:
    codes = [code for code in " ".join(parts).encode() if code in CHARACTERS]
    return torch.tensor(codes) - CHARACTERS.start


def _loss(model: nn.Module, windows: Tensor) -> Tensor:
    logits = model(windows[:, :-1])
    return functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


def text() -> Task:
    parts = paragraphs()
    training = _tokens([part for index, part in enumerate(parts) if index % 10])
    windows = training.unfold(0, CONTEXT + 1, 1)
    unseen = _tokens(parts[::10]).unfold(0, CONTEXT + 1, CONTEXT + 1)
    spaced = torch.linspace(0, len(unseen) - 1, HELD_OUT_WINDOWS).long()

    def batches() -> Iterator[Tensor]:
        while True:
            yield windows[torch.randint(len(windows), (BATCH,))]

    return Task(
        model=Transformer,
        loss=_loss,
        batches=batches,
        held_out=unseen[spaced].chunk(4),
        steps=300,
        threads=1,
        description=f"a transformer on the help topics of Python {platform.python_version()}",
    )
