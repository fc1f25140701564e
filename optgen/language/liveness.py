"""Which equations a step needs."""

from optgen.language.printing import is_unpacked
from optgen.language.program import (
    Block,
    Choice,
    Equation,
    Program,
    Repeat,
    Statement,
    assigned,
    expression_of,
    names_in,
    rewritten,
    walk,
)


def stored_names(program: Program) -> set[str]:
    return {program.param, *(state.name for state in program.stored)}


def live_before(
    block: Block, live: set[str], used: set[int], asserts: bool
) -> set[str]:
    """The names that `block` needs, to give those that are `live` after it.

    Adds the equations whose value is read to `used`. With `asserts`, any reading counts.
    Without, only one that leads to a stored value, or an assert on the parameter.
    """
    for statement in reversed(block):
        reads = names_in(expression_of(statement))
        if isinstance(statement, Equation):
            if statement.target in live:
                used.add(id(statement))
            if statement.target in live or asserts:
                live = live - {statement.target} | reads
        elif isinstance(statement, Choice):
            arms = (statement.then, statement.otherwise)
            live = reads.union(*(live_before(arm, live, used, asserts) for arm in arms))
        elif isinstance(statement, Repeat):
            while (more := live_before(statement.body, live, used, asserts)) - live:
                live = live | more
            live = live | reads
        elif asserts:
            live = live | reads
            live = live.union(
                *(names_in(p) for p in statement.message if not isinstance(p, str))
            )
    return live


def without_asserts(program: Program, block: Block) -> Block:
    """`block` without its asserts, and the equations and branches that serve only them."""
    stored, read_at_first = stored_names(program), set[int]()
    live_before(block, stored, read_at_first, asserts=True)
    dropped = set[int]()

    def kept(statement: Statement) -> Statement | None:
        gone = id(statement) in dropped or not assigned((statement,))
        return None if gone else statement

    while True:
        block, still_read = rewritten(block, kept), set[int]()
        live_before(block, stored, still_read, asserts=True)
        unread = read_at_first - still_read
        equations = [s for s in walk(block) if isinstance(s, Equation)]
        # The names of `a, b = whole` share a line, so they stay or go together.
        wholes = {
            s.value.args[0]
            for s in equations
            if is_unpacked(s.value) and id(s) not in unread
        }
        found = {
            id(s)
            for s in equations
            if id(s) in unread
            and not (is_unpacked(s.value) and s.value.args[0] in wholes)
        }
        if found == dropped:
            return block
        dropped = found
