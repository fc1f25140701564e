"""Settings of a spec's hyperparameters that between them reach its branches."""

import itertools
import random
from collections.abc import Sequence
from typing import Any

import torch

from optgen.ir.algorithm import Algorithm
from optgen.ir.nodes import Node, postorder
from optgen.language.program import REQUIRED, Hyperparameter
from optgen.operations import COMPARISONS

Settings = dict[str, Any]
SHAPES = ((6, 6), (7,), (3, 4, 5), (5, 9), (), (9, 4), (33, 17), (4, 3, 1, 2))


def accepted_shapes(
    cls: type, settings: Settings, shapes: Sequence[tuple[int, ...]] = SHAPES
) -> list[tuple[int, ...]]:
    """Those of `shapes` that the spec's asserts allow, with these settings."""
    accepted = []
    for shape in shapes:
        try:
            cls([torch.zeros(shape)], **settings)
        except (ValueError, TypeError):
            continue
        accepted.append(shape)
    return accepted


def _mentions(node: Node, name: str) -> bool:
    return any(
        leaf.op == "hyper" and leaf.attr[0] == name for leaf in postorder([node])
    )


def _candidates(hyper: Hyperparameter, algorithm: Algorithm) -> list[list[Any]]:
    """Other values to try. Of each inner list, the first that the asserts allow is used."""
    default = hyper.default
    if isinstance(default, bool):
        return [[not default]]
    nodes = algorithm.nodes + postorder(r.test for r in algorithm.requirements)
    named = [
        n.attr
        for n in nodes
        if n.op == "equals" and n.args[0].op == "hyper" and _mentions(n, hyper.name)
    ]
    found: list[list[Any]] = [
        [value] for value in dict.fromkeys(named) if value != default
    ]
    tested = any(
        n.op in COMPARISONS and _mentions(n, hyper.name) for n in algorithm.nodes
    )
    if default is None and not any(named):
        found.append(
            [(0.5, 0.8), (0.5, 0.8, 0.9)]
            if hyper.parts
            or any(n.op == "item" and _mentions(n, hyper.name) for n in nodes)
            else [3, 0.5]
        )
    elif isinstance(default, tuple):
        found += [[tuple(1e-3 if part is None else part for part in default)]] * (
            None in default
        )
        found += [[(0.0, *default[1:])]] * tested
    elif isinstance(default, int | float):
        found += [[0.1, 2]] if default == 0 else [[0.0]] * tested
        found += [[3]] * (default > 3)
    return found


def required_settings(algorithm: Algorithm, cls: type) -> Settings:
    """Values that the asserts allow, for the hyperparameters that have no default."""
    names = [h.name for h in algorithm.program.hyperparameters if h.default is REQUIRED]
    for values in itertools.islice(
        itertools.product((1e-2, 0.5, 2, (0.9, 0.99)), repeat=len(names)), 256
    ):
        if accepted_shapes(cls, settings := dict(zip(names, values, strict=True))):
            return settings
    return dict.fromkeys(names, 1e-2)


def configurations(
    algorithm: Algorithm, cls: type, combinations: int = 3, seed: int = 0
) -> list[Settings]:
    """The defaults, each switch alone, and a seeded sample of combinations."""
    base = required_settings(algorithm, cls)
    choices = [
        (h.name, values)
        for h in algorithm.program.hyperparameters
        for values in _candidates(h, algorithm)
    ]
    choices.append(("maximize", [True]))
    changes: list[Settings] = []
    for name, values in choices:
        # One that is not allowed alone, as Nesterov without momentum, gets a companion.
        alone = [{name: value} for value in values]
        paired = [{other: options[0], name: values[0]} for other, options in choices]
        changes += itertools.islice(
            (c for c in alone + paired if accepted_shapes(cls, base | c)), 1
        )
    found = [base, *(base | change for change in changes)]
    chance, wanted = random.Random(seed), len(found) + combinations
    for _ in range(20 * combinations):
        settings = dict(base)
        for change in chance.sample(changes, (len(changes) + 1) // 2):
            settings |= change
        if (
            len(found) < wanted
            and settings not in found
            and accepted_shapes(cls, settings)
        ):
            found.append(settings)
    return found
