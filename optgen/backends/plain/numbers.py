"""Python for the values that are known before any tensor is read."""

import contextlib
from collections.abc import Iterator, Sequence

from optgen.backends.code import Code, python_literal, python_tuple
from optgen.backends.plain.traits import Traits
from optgen.ir import build
from optgen.ir.guards import condition
from optgen.ir.nodes import FALSE, TRUE, Kind, Node, Type, const, make, postorder
from optgen.language.printing import INFIX
from optgen.language.program import REQUIRED, SEED

_HELPERS = {
    "div": "_divide",
    "pow": "_power",
    "sqrt": "_sqrt",
    "remainder": "_remainder",
    "floor_divide": "_floor_divide",
}
_BUILT_IN = {"maximum": "max", "minimum": "min", "abs": "abs", "atan2": "math.atan2"}
_KEEP_WHOLE = ("add", "sub", "mul", "neg", "maximum", "minimum")
_COMPARISON = 4


def literal(node: Node) -> Code:
    value = node.attr
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e6:
        value = value if str(value) == "-0.0" else int(value)
    text = python_literal(value)
    return Code(text, 7) if text.startswith("-") else Code(text)


class Numbers:
    """Writes hoisted values for one function. `lines` defines the names that they use.

    `group` is the dict that holds the hyperparameters, or "" where they are the
    function's own arguments. `checked` says that the spec's asserts have passed.
    """

    def __init__(
        self, traits: Traits, group: str = "group", checked: bool = True
    ) -> None:
        self.traits, self.names, self.group = traits, traits.names(), group
        self.guards, self.named = traits.algorithm.guards, traits.named
        self.ranges = traits.ranges if checked else traits.unchecked_ranges
        self.path = TRUE
        """What the enclosing `if`s have found to hold."""
        self.shaped_like = "_real(param)" if traits.complex else "param"
        self.options_are_arguments = False
        self.reads_in_place = False
        """Whether a hyperparameter is read from the group at each use, with no name."""
        self._hypers = {h.name: h for h in traits.program.hyperparameters}
        self._read: dict[str, str] = {}
        self._parts: dict[str, dict[int, str]] = {}
        self._defined: dict[Node, str] = {}

    @contextlib.contextmanager
    def assuming(self, test: Node, holds: bool = True) -> Iterator[None]:
        outer = self.path
        if test.kind is Kind.HOST:
            guard = self.guards.of(test)
            guard = guard if holds else self.guards.negate(guard)
            self.path = self.guards.both(outer, guard)
        yield
        self.path = outer

    def implies(self, test: Node) -> bool:
        """Whether `test` holds wherever the code that is being written runs."""
        fails = self.guards.negate(self.guards.of(test))
        return self.guards.both(self.path, fails) is FALSE

    def guard(self, guard: Node) -> Code:
        """A guard in the spec's own words, where one of its tests is the same."""
        named = [node for node in self.named if node.type is Type.BOOL]
        for test in [*named, *self.traits.tests]:
            if self.guards.of(test) is guard:
                return self(test)
            if self.guards.negate(self.guards.of(test)) is guard:
                return self(build.elementwise("logical_not", test))
        return self(condition(guard))

    def lines(self) -> list[str]:
        lines = []
        for name, hyper in self._hypers.items():
            if name in self._read:
                lines.append(self._read[name])
            if name in self._parts:
                indices = range(len(hyper.default))
                parts = [self._parts[name].get(index, "_") for index in indices]
                values = self._entry(name)
                if self._holds_numbers(name):
                    values = f"map(float, {values})"
                lines.append(f"{python_tuple(parts)[1:-1]} = {values}")
        return [*lines, *self._defined.values()]

    def __call__(self, node: Node) -> Code:
        if node not in self.named or self._is_part(node):
            return self._written(node)
        name = self.names.of(("host", node), self.named[node])
        if node not in self._defined:
            outer, self.path = self.path, TRUE
            text = self._written(node).text
            self.path, self._defined[node] = outer, f"{name} = {text}"
        return Code(name)

    def whole(self, node: Node) -> str:
        """A size or a count, as an int."""
        text = self(node).text
        return text if self._is_whole(node) else f"int({text})"

    def sizes(self, node: Node) -> str:
        if node.op != "tuple":
            return self(node).text
        return python_tuple(map(self.whole, node.args))

    def boolean(self, node: Node) -> Code:
        """A condition as True or False, where `if` would take any value."""
        loose = any(n.op in ("truth", "mode", "option") for n in postorder([node]))
        return Code(f"bool({self(node).text})") if loose else self(node)

    def _is_whole(self, node: Node) -> bool:
        if node.op == "const":
            return literal(node).text.lstrip("-").isdigit()
        divides = node.op in ("floor_divide", "remainder") and self.ranges.is_safe(node)
        if divides or node.op in _KEEP_WHOLE:
            return all(map(self._is_whole, node.args))
        return node.op in ("size", "numel", "ndim", "length", "nesting")

    def _entry(self, name: str) -> str:
        if self.group and name in self.traits.program.conventions.optional:
            return f"{self.group}.get({name!r})"
        return f"{self.group}[{name!r}]" if self.group else name

    def _holds_numbers(self, name: str) -> bool:
        default = self._hypers[name].default
        is_seed = name == SEED and self.traits.program.draws
        if name in self.traits.nullable or is_seed or not self.ranges.checked:
            return False
        if default is REQUIRED:
            return name in self.traits.used_as_numbers
        parts = default if isinstance(default, tuple) else (default,)
        return all(type(part) in (int, float) for part in parts)

    def _hyper(self, name: str) -> Code:
        if not self.group or isinstance(self._hypers[name].default, bool | str | tuple):
            return Code(self._entry(name))
        local, value = self.names.of(("hyper", name), name), self._entry(name)
        # A tensor, as a learning rate may be, is read here.
        value = f"float({value})" if self._holds_numbers(name) else value
        in_place = self.reads_in_place or self.traits.is_read_once(name)
        if in_place and self.ranges.checked:
            return Code(value)
        self._read[name] = f"{local} = {value}"
        return Code(local)

    def _is_part(self, node: Node) -> bool:
        """Whether `node` comes of unpacking a hyperparameter that is always a tuple."""
        if node.op != "item" or [arg.op for arg in node.args] != ["hyper", "const"]:
            return False
        whole = node.args[0]
        tested = make("equals", whole, attr=None, type=Type.BOOL)
        is_fixed = whole.attr[0] not in self.traits.algorithm.tables
        return whole.attr[1] == "tuple" and is_fixed and tested not in self.traits.nodes

    def _part(self, node: Node) -> Code:
        name, _, length = node.args[0].attr
        index = int(node.args[1].attr) % length
        given = self._hypers[name].parts
        hint = given[index] if len(given) == length else f"{name}_{index}"
        hint = self.traits.algorithm.host_names.get(node, hint)
        local = self.names.of(("part", name, index), hint)
        self._parts.setdefault(name, {})[index] = local
        return Code(local)

    def _may_be_none(self, node: Node) -> bool:
        if node.op == "hyper":
            unset = node.attr[0] in self.traits.nullable
        elif self._is_part(node):
            unset = node.args[0].attr[0] in self.traits.nullable
        else:
            unset = True
        is_set = build.elementwise("ne", node, const(None))
        is_true = make("truth", node, type=Type.BOOL)
        return unset and not self.implies(is_set) and not self.implies(is_true)

    def _written(self, node: Node) -> Code:
        op, args = node.op, node.args
        if op == "const":
            return literal(node)
        if op == "hyper":
            return self._hyper(node.attr[0])
        if op == "reduced_shape":
            return Code(f"_with_one({self(args[0]).text}, {self.whole(args[1])})")
        if op == "length":
            return Code(f"len({self(args[0]).within(2)} or ())")
        if op == "nesting":
            return Code(f"_nesting({self(args[0]).text})")
        if op == "truth":
            return self(args[0])
        if op == "number":
            return self._number(args[0])
        if op == "item" and self._is_part(node):
            return self._part(node)
        if op == "item":
            return Code(f"_item({self(args[0]).text}, {self.whole(args[1])})")
        if op == "tuple":
            return Code(python_tuple(self(arg).text for arg in args))
        if op == "equals":
            return self._equals(node, "==" if isinstance(node.attr, str) else "is")
        if op == "logical_not" and args[0].op == "equals" and args[0] not in self.named:
            return self._equals(
                args[0], "!=" if isinstance(args[0].attr, str) else "is not"
            )
        if op == "logical_not" and args[0].op == "given" and args[0] not in self.named:
            return Code(self(args[0]).text.replace(" in ", " not in ", 1), _COMPARISON)
        if op == "size":
            return self._size(args[1])
        if op == "logical_or" and (member := self._membership(node, "in")):
            return member
        if op == "logical_not" and (member := self._membership(args[0], "not in")):
            return member
        if op in ("where", "logical_and", "logical_or"):
            return self._short_circuit(node)
        if not args:
            return self._fact(node)
        return self.arithmetic(node, [self(arg) for arg in args])

    def _number(self, value: Node) -> Code:
        code = self(value)
        if self._may_be_none(value):
            return Code(f"_number({code.text})")
        is_flag = value.op == "hyper" and value.attr[1] == "bool"
        return Code(f"float({code.text})") if is_flag else code

    def _equals(self, node: Node, sign: str) -> Code:
        return Code(f"{self(node.args[0]).within(5)} {sign} {node.attr!r}", _COMPARISON)

    def _membership(self, node: Node, sign: str) -> Code | None:
        """`x == "a" or x == "b"` as `x in ("a", "b")`."""
        nodes = postorder([node], lambda n: n.args if n.op == "logical_or" else ())
        tests = [n for n in nodes if n.op != "logical_or"]
        alike = all(n.op == "equals" and n.args == tests[0].args for n in tests)
        alike = alike and not any(isinstance(n.attr, bool) for n in tests)
        if len(tests) < 2 or not alike or any(n in self.named for n in nodes):
            return None
        options = python_tuple(repr(n.attr) for n in tests)
        return Code(f"{self(tests[0].args[0]).within(5)} {sign} {options}", _COMPARISON)

    def _size(self, index: Node) -> Code:
        if index.op == "const":
            dim = int(index.attr)
            if self.has_dimensions(dim + 1 if dim >= 0 else -dim):
                return Code(f"{self.shaped_like}.shape[{dim}]")
        return Code(f"_size({self.shaped_like}, {self.whole(index)})")

    def has_dimensions(self, count: int) -> bool:
        """Whether the parameter is sure to have so many, here."""
        ndim = make("ndim")
        tests = [("gt", count - 1), ("ge", count), ("eq", count), ("eq", count + 1)]
        asserted = [r.test for r in self.traits.algorithm.requirements]
        for op, bound in tests:
            test = build.elementwise(op, ndim, const(bound))
            if self.implies(test) or self.ranges.checked and test in asserted:
                return True
        return False

    def _fact(self, node: Node) -> Code:
        if node.op == "step":
            return Code(self.names.of(node, self.traits.program.step))
        if node.op == "first":
            return Code(f"{node.attr!r} in new", _COMPARISON)
        if node.op == "input":
            return Code(f"inputs.get({node.attr!r}, math.nan)")
        if node.op == "given":
            tensors = [x.key for x in self.traits.algorithm.tensor_inputs.values()]
            if node.attr in tensors:
                return Code(f"param in inputs[{node.attr!r}]", _COMPARISON)
            return Code(f"{node.attr!r} in inputs", _COMPARISON)
        if node.op in ("mode", "option"):
            return Code(self.option(node.attr))
        facts = {
            "shape": f"{self.shaped_like}.shape",
            "ndim": f"{self.shaped_like}.ndim",
            "numel": f"{self.shaped_like}.numel()",
            "machine_eps": "torch.finfo(param.dtype).eps",
            "is_sparse": "param.grad.is_sparse",
        }
        return Code(facts[node.op])

    def option(self, key: str) -> str:
        if self.options_are_arguments:
            return key
        if key in self.traits.group_keys:
            return self._entry(key)
        return f"{self.group}.get({key!r})"

    def _short_circuit(self, node: Node) -> Code:
        first, *rest = node.args
        if rest == [TRUE, FALSE]:
            return self.boolean(first)
        if rest == [FALSE, TRUE]:
            return self.boolean(build.elementwise("logical_not", first))
        test = self(first)
        with self.assuming(first, node.op != "logical_or"):
            second = self(rest[0])
        if node.op != "where":
            return self._chained(node) or self.arithmetic(node, [test, second])
        with self.assuming(first, False):
            return choice(test, second, self(rest[1]))

    def _chained(self, node: Node) -> Code | None:
        """`a <= x and x < b` as `a <= x < b`."""
        left, right = node.args
        ordered = {left.op, right.op} <= {"lt", "le"} and node.op == "logical_and"
        if not ordered or left.args[1] is not right.args[0] or left in self.named:
            return None
        end = self(right.args[1]).within(5)
        return Code(f"{self(left).text} {INFIX[right.op][1]} {end}", _COMPARISON)

    def arithmetic(self, node: Node, args: Sequence[Code]) -> Code:
        """One operation on Python numbers, which never raises."""
        op, listed = node.op, ", ".join(arg.text for arg in args)
        if op == "where":
            return choice(*args)
        if op == "logical_not":
            return Code(f"not {args[0].within(_COMPARISON)}", 3)
        if op == "neg":
            return Code(f"-{args[0].within(8)}", 7)
        if op == "square" and listed.isidentifier():
            return Code(f"{listed} * {listed}", 6)
        if op in ("square", "sign"):
            return Code(f"_{op}({listed})")
        if op in _BUILT_IN:
            return Code(f"{_BUILT_IN[op]}({listed})")
        if op in _HELPERS and not self.ranges.is_safe(node):
            return Code(f"{_HELPERS[op]}({listed})")
        if op == "pow":
            return Code(f"{args[0].within(9)} ** {args[1].within(7)}", 8)
        if op in INFIX:
            return infix(op, *args)
        if self.ranges.is_safe(node):
            return Code(f"math.{op}({listed})")
        return Code(f"_apply({op!r}, {listed})")


def infix(op: str, left: Code, right: Code) -> Code:
    strength, sign = INFIX[op]
    first = left.within(strength + 1 if strength == _COMPARISON else strength)
    if op == "logical_or":  # Brackets save the reader from ranking `and` and `or`.
        first = left.within(3) if left.strength == 2 else first
        return Code(f"{first} or {right.within(3)}", strength)
    second = right.within(strength if op == "logical_and" else strength + 1)
    return Code(f"{first} {sign} {second}", strength)


def choice(test: Code, chosen: Code, other: Code) -> Code:
    return Code(f"{chosen.within(1)} if {test.within(1)} else {other.text}", 0)
