"""`make mutants`: counts the planted errors that `verify` catches, over the catalogue.

It fails below 98%, on a survivor that changes something or has no reason, and on a spec
whose own code does not pass.
"""

import multiprocessing
import sys
from collections import Counter

import torch

from tests.checker.helpers import checked, checker_for, is_caught
from tests.checker.mutants import candidates, compiles
from tests.checker.survivors import differs, reason
from tests.support import IMPLEMENTATIONS, SPECS

TARGET = 0.98
TURNS = ("single", "foreach", "fused") * 5 + ("native",)
"""Each error goes into one implementation. Native's turn is rare, as it needs a build."""


def complaints_about_right_code(name):
    checker = checker_for(name)
    for implementation in IMPLEMENTATIONS:
        row = checked(name, checker.program, implementation)
        if complaint := row.faults() or row.doubt(checker.program):
            yield f"{name}: its own {implementation} does not pass: {complaint}"


def sweep(name):
    """The errors planted and caught, by kind; the survivors; and what is amiss."""
    torch.set_num_threads(1)
    checker, planted, caught = checker_for(name), Counter(), Counter()
    survivors, amiss = [], list(complaints_about_right_code(name))
    for turn, mutant in enumerate(filter(compiles, candidates(checker.program))):
        planted[mutant.kind] += 1
        if is_caught(name, mutant.program, TURNS[turn % len(TURNS)]):
            caught[mutant.kind] += 1
        elif differs(checker, mutant):
            amiss.append(f"{name}: {mutant.text}, which changes a result")
        elif why := reason(mutant):
            survivors.append(f"{name}: {mutant.text}: {why}")
        else:
            amiss.append(f"{name}: {mutant.text}, for no known reason")
    return name, planted, caught, survivors, amiss


def main(names):
    planted, caught, amiss = Counter(), Counter(), []
    context = multiprocessing.get_context(
        "fork" if sys.platform == "linux" else "spawn"
    )
    # A process for each spec, which takes its recordings and classes with it.
    with context.Pool(maxtasksperchild=1) as pool:
        for name, here, found, survivors, lines in pool.imap_unordered(sweep, names):
            planted, caught, amiss = planted + here, caught + found, amiss + lines
            print(f"{name}: {found.total()} of {here.total()} caught", flush=True)
            print(
                "".join(f"    {line}\n" for line in survivors + lines),
                end="",
                flush=True,
            )
    for kind in sorted(planted):
        print(f"{kind}: {caught[kind]} of {planted[kind]}")
    share = caught.total() / planted.total()
    print(
        f"{caught.total()} of {planted.total()} caught: {share:.1%}", *amiss, sep="\n"
    )
    return int(share < TARGET or bool(amiss))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or list(SPECS)))
