"""A small convolutional network learns handwritten digits.

The images are E. Alpaydin and C. Kaynak's "Optical Recognition of Handwritten Digits",
from the UCI Machine Learning Repository, as scikit-learn ships them.
"""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from optgen.errors import OptgenError
from optgen.racing.task import Task

BATCH = 32


def _network() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 8, 3),
        nn.ReLU(),
        nn.Conv2d(8, 16, 3, stride=2, padding=1),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(16 * 3 * 3, 32),
        nn.ReLU(),
        nn.Linear(32, 10),
    )


def _loss(model: nn.Module, batch: tuple[Tensor, Tensor]) -> Tensor:
    # Unsmoothed, a few confident mistakes would make up most of the held-out loss.
    return nn.functional.cross_entropy(model(batch[0]), batch[1], label_smoothing=0.1)


def digits() -> Task:
    try:
        from sklearn.datasets import load_digits
    except ImportError:
        raise OptgenError(
            "the task `digits` needs scikit-learn's data: pip install scikit-learn"
        ) from None
    data = load_digits()
    images = torch.tensor(data.images, dtype=torch.float32)[:, None] / 8 - 1
    labels = torch.tensor(data.target, dtype=torch.long)
    cut = len(images) * 3 // 4

    def batches() -> Iterator[tuple[Tensor, Tensor]]:
        for chosen in torch.randperm(cut)[: cut - cut % BATCH].split(BATCH):
            yield images[chosen], labels[chosen]

    return Task(
        model=_network,
        loss=_loss,
        batches=batches,
        held_out=[(images[cut:], labels[cut:])],
        steps=300,
        threads=1,
        description="a convolutional network on scikit-learn's 8 x 8 digits",
    )
