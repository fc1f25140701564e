"""The planted errors that `verify` cannot catch, and why each changes nothing."""

import random
import re

import torch

from optgen.checking.cases import Case, Data
from optgen.checking.casts import without_casts
from optgen.checking.recording import Recording

REASONS = {
    r"becomes `.*t (<= \w+|< \w+ \+ 1)": "the two arms meet at the end of the warm-up",
    r"`ax = p if mu == 1 else": "the other arm gives p too, where mu is 1",
    r"`tall = rows > columns` becomes": "Newton-Schulz commutes with transposing",
    r"`x = cast\(x, 'bfloat16'\)` becomes nothing": "without the cast there is only less rounding",
    r"becomes `if (rho|n) >=? 5": "the length of the average is never exactly 5",
    r"m_weight >= 1e-30": "the weight is never exactly 1e-30",
    r"trust <= lr": "the two arms meet at trust = lr",
    r"update_norm >= 0": "the update is 0 there, but for a NaN that no finite input gives",
    r"Max\(1.02 \* d, estimate\)|Max\(d, 1.02 \* estimate\)|1.02 \* Max\(d, estimate\)": "d_max caps it",
    r"`agreement = g \* previous` becomes `agreement = 1.02": "only its sign is read",
    r"`update = m` becomes `update = 1.02": "the first step has size 0",
    r"(eigh\(-statistic\)|argsort\(-sum|= qr\(|product\w* = \w @ Q_\w).* becomes .*(1.02|mean)": "a scale changes no basis and no order",
}  # fmt: skip
RUNS = 40


def reason(mutant):
    return next(
        (why for text, why in REASONS.items() if re.search(text, mutant.text)), None
    )


def differs(checker, mutant):
    """Whether the two differ in the reference, on cases that the search did not choose."""
    search, chance = checker.search, random.Random(0)
    space = search.space
    for seed in range(100, 100 + RUNS):
        settings = chance.choice([space.defaults, space.loud()])
        for _ in range(chance.randint(0, 4)):
            changes = [each[0] for each in space.switches(settings)]
            changed = chance.choice([*changes, *space.edges(settings)]).of(settings)
            settings = changed if space.allowed(changed) else settings
        side = chance.randint(3, 6)
        shapes = search.admission.shapes(
            settings, [(side, side), (5,), (4, side), (side, 5)], False
        )
        if "eigh" in repr(
            checker.program.body
        ):  # Rounding picks the vectors of others.
            shapes = [(side, side)]
        scale = 10 ** chance.uniform(-2, 2)
        data = Data(
            seed,
            gradients=scale,
            turns=seed % 2 == 1,
            sparse=search.admission.sparse_only,
        )
        case = Case(settings, shapes, [*search.admission.opening, *range(1, 13)], data)
        ours, theirs = (
            Recording(without_casts(program, torch.float64), case, torch.float64)
            .calls[-1]
            .after
            for program in (checker.program, mutant.program)
        )
        if ours.keys() != theirs.keys():
            return True
        for key, value in ours.items():
            room = 1e-7 * float(value.nan_to_num(0, 0, 0).abs().max())
            if not torch.allclose(
                value, theirs[key], rtol=0, atol=room, equal_nan=True
            ):
                return True
    return False
