"""Puts a `del` after the last use of each temporary in a block of Python."""

import re

_TARGETS = re.compile(r"\(?([\w, ]+?)\)?(?:: \w+)? = ")


def assigned(lines: list[str]) -> set[str]:
    """The names that the block itself binds, outside its loops and branches."""
    found = (_TARGETS.match(line) for line in lines if not line.startswith(" "))
    return {name for match in found if match for name in _words(match[1])}


def freeing(lines: list[str], temporaries: set[str]) -> list[str]:
    """Those that live until the block ends or returns are left to that."""
    backwards: list[str] = []
    alive, statement = set(temporaries), list[str]()
    for line in reversed(lines):
        statement.append(line)
        if line.startswith(" "):
            continue
        last_used = alive & _words(" ".join(statement))
        alive -= last_used
        at_end = all(later.startswith("return ") for later in backwards)
        if last_used and not at_end:
            backwards.append(f"del {', '.join(sorted(last_used))}")
        backwards += statement
        statement = []
    return backwards[::-1]


def _words(text: str) -> set[str]:
    return set(re.findall(r"(?<![\w.])\w+", text))
