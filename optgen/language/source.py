"""A function's syntax tree, and positions within it."""

import ast
import functools
import linecache
from dataclasses import dataclass
from types import FunctionType

from optgen.errors import Position, SpecError


@dataclass(frozen=True)
class Source:
    """A function, with the text that its file had when it was defined."""

    function: FunctionType
    lines: tuple[str, ...]

    @classmethod
    def of(cls, function: object) -> "Source":
        if not isinstance(function, FunctionType):
            raise SpecError(f"expected a function made with `def`, not {function!r}")
        file = function.__code__.co_filename
        linecache.checkcache(file)
        return cls(function, tuple(linecache.getlines(file, function.__globals__)))

    @functools.cached_property
    def tree(self) -> ast.FunctionDef | ast.Lambda:
        code = self.function.__code__
        found = [
            node
            for node in _functions("".join(self.lines))
            if getattr(node, "name", "<lambda>") == code.co_name
            and _first_line(node) == code.co_firstlineno
        ]
        if len(found) == 1:
            return found[0]
        if found:
            message = "two lambdas share this line; give each a line or a `def`"
            raise SpecError(message, self.position(found[1]))
        line = code.co_firstlineno
        raise SpecError(
            f"cannot find the source of `{code.co_name}`; define it with a plain "
            "`def` in a file or a notebook cell",
            (
                Position(code.co_filename, line, 1, self.lines[line - 1])
                if line <= len(self.lines)
                else None
            ),
        )

    def position(self, node: ast.AST) -> Position:
        line, offset = getattr(node, "lineno", 1), getattr(node, "col_offset", 0)
        return position_in(
            self.function.__code__.co_filename, line, offset, self.lines[line - 1]
        )

    def position_after(self, node: ast.expr, sign: str) -> Position:
        """Where `sign` follows `node`; the syntax tree has no place for an operator."""
        line = node.end_lineno or node.lineno
        text = self.lines[line - 1]
        offset = text.encode().find(sign.encode(), node.end_col_offset)
        if offset < 0:
            return self.position(node)
        return position_in(self.function.__code__.co_filename, line, offset, text)

    def error(self, node: ast.AST, message: str) -> SpecError:
        return SpecError(message, self.position(node))

    def outer_names(self) -> dict[str, object]:
        """What the function sees besides its own names, but for the builtins."""
        names = dict(self.function.__globals__)
        cells = self.function.__closure__ or ()
        for name, cell in zip(self.function.__code__.co_freevars, cells, strict=True):
            try:
                names[name] = cell.cell_contents
            except ValueError:
                names.pop(name, None)
        return names


def position_in(file: str, line: int, byte_offset: int, text: str) -> Position:
    """Python counts columns in UTF-8 bytes; people count characters."""
    before = text.encode()[:byte_offset].decode(errors="ignore")
    return Position(file, line, len(before) + 1, text)


@functools.lru_cache(maxsize=64)
def _functions(text: str) -> list[ast.FunctionDef | ast.Lambda]:
    try:
        tree = ast.parse(text.removeprefix("\ufeff"))
    except SyntaxError:
        return []
    return [n for n in ast.walk(tree) if isinstance(n, ast.FunctionDef | ast.Lambda)]


def _first_line(node: ast.FunctionDef | ast.Lambda) -> int:
    return min(n.lineno for n in [node, *getattr(node, "decorator_list", [])])
