"""Checkers for the catalogue, and wrong code to put before them."""

import functools

from optgen.checking.agreement import DTYPES
from optgen.checking.report import Row
from optgen.checking.search import Request
from optgen.checking.verification import Checker, Entrant
from optgen.compiler import module_source
from optgen.language.reader import read_spec
from optgen.output.loaded import run_source
from tests.support import SPECS


@functools.cache
def checker_for(name):
    """It keeps the reference's runs, which all that is checked against it shares."""
    checker = Checker(read_spec(SPECS[name]), Request())
    checker.judge = functools.cache(checker.judge)
    return checker


def checked(name, code, implementation="single", dtypes=DTYPES):
    """The row that `verify` would print, were the class compiled from `code`."""
    row = Row("cpu", implementation)
    entrant = Entrant(row, {"implementation": implementation}, dtypes)

    def build(program):
        source = module_source([program], "trial", only=[implementation])
        return run_source(source, program.name)

    for dtype in dtypes:
        checker_for(name).run([entrant], build, dtype, code)
    return row


def is_caught(name, code, implementation):
    return any(
        not checked(name, code, implementation, [dtype]).agrees for dtype in DTYPES
    )
