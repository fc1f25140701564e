"""Out-of-place torch code, for one parameter or for a stack of them.

The operations and their order are those of the full class, and so are the bits. The
code may use the locals `param`, `dtype` and, in a stack, `dims`.
"""

import re
from collections.abc import Sequence

from optgen.backends.code import Code, fill, indented, python_tuple, use_counts
from optgen.backends.graph import GraphWriter, changes_rank
from optgen.backends.names import Names
from optgen.backends.plain import forms
from optgen.backends.plain.forms import Form, Rank
from optgen.backends.plain.numbers import Numbers, choice, infix
from optgen.ir.algorithm import Algorithm
from optgen.ir.nodes import (
    ONE,
    TRUE,
    ZERO,
    Kind,
    Node,
    Type,
    make,
    postorder,
    tensor_args,
)
from optgen.ir.rewrites import addmm_unless_known
from optgen.operations import COMPARISONS, DECOMPOSITIONS, OPERATIONS

_ASSIGNMENT = re.compile(r"[\w.]+ = ")
_CLAMPS = {"maximum": "clamp_min", "minimum": "clamp_max"}
_FUNCTIONS = {
    "maximum": "torch.maximum({0}, {1})",
    "minimum": "torch.minimum({0}, {1})",
    "atan2": "torch.atan2({0}, {1})",
    "remainder": "torch.remainder({0}, {1})",
    "floor_divide": "torch.div({0}, {1}, rounding_mode='floor')",
}


def method(subject: Code, call: str) -> Code:
    return Code(f"{subject.within(9)}.{call}")


def call(function: str, *arguments: Code | str) -> Code:
    texts = (x if isinstance(x, str) else x.text for x in arguments)
    return Code(f"{function}({', '.join(texts)})")


class ExpressionWriter(GraphWriter):
    lists = False
    """Whether values are stacks, with a first dimension for the parameters."""
    dtype = "dtype"

    def __init__(self, algorithm: Algorithm, names: Names, host: Numbers) -> None:
        super().__init__(algorithm, names, host)
        self.numbers, self.traits = host, host.traits
        self.forms: dict[Node, Form] = {}
        self.narrowed: set[Node] = set()
        """The scalars whose code has the dtype of the arithmetic already."""
        self.carried: dict[Node, list[str]] = {}
        self.equations_at: dict[Node, str] = {}
        """In a loop's body, the equation that ends at each node."""
        self.assigning: Node | None = None
        self.p = self.variable(algorithm.param)

    def variable(self, node: Node) -> str:
        node = self.traits.namesakes.get(node, node)
        return self.names.of(node, self.traits.hints.get(node, node.attr[0]))

    def form(self, node: Node) -> Form:
        return forms.form_of(node, self.forms)

    def is_matrix(self, node: Node) -> bool:
        rank = self.form(node).rank
        like_matrix = rank is Rank.LIKE_PARAM and self.numbers.has_dimensions(2)
        return self.lists or rank is Rank.MATRIX or like_matrix

    def constant(self, number: Code, dtype: str = "dtype") -> Code:
        return Code(f"param.new_full((), {number.text}, dtype={dtype})")

    def scalar_tensor(self, node: Node) -> Code:
        if not self.form(node).is_number:
            return self.code(node)
        dtype = "torch.bool" if node.type is Type.BOOL else "torch.float64"
        return self.constant(self._operand_code(node), dtype)

    def operation(self, node: Node) -> Code:
        if fused := addmm_unless_known(node, self.known):
            return call("_addmm", *map(self.code, fused.args))
        if node.op == "entry":
            return call("_entry", *map(self.code, node.args))
        if node.op in ("stream", "draw", "draw_matrix"):
            return self.draw(node)
        if self.form(node).is_number:
            return self.numbers.arithmetic(node, list(map(self.code, node.args)))
        if node.op in OPERATIONS:
            return self._elementwise(node)
        if node.op == "loop":
            return Code(python_tuple(self._rounds(node)))
        if node.op == "result" and node.args[0].op == "loop":
            return Code(self._rounds(node.args[0])[node.attr])
        if node.op == "result":
            return Code(f"{self.code(node.args[0]).within(9)}[{node.attr}]")
        if node.op == "reduce":
            return self._reduction(node)
        if node.op in ("spread", "lift"):
            return self._as_tensor(node.args[0], node.kind)
        if node.op == "fit":
            return method(
                self.code(node.args[0]), f"expand_as({self.code(node.args[1]).text})"
            )
        if node.op == "tuple":
            return Code(python_tuple(self.code(arg).text for arg in node.args))
        return self._matrix_operation(node)

    def draw(self, node: Node) -> Code:
        if node.op == "stream":
            seed, key = map(self.code, node.args)
            params = "params" if self.lists else "[param]"
            dims = ["dims"] if self.lists and self.traits.shaped else []
            return call(
                "_stream", params, "positions", seed, key, str(node.attr[0]), *dims
            )
        words = list(map(self.code, node.args[:3]))
        if node.op == "draw":
            return call("_draw_like", self.p, *words, str(node.attr))
        sizes = self.numbers.sizes(node.args[3])
        return call("_draw_matrix", *words, sizes, str(node.attr), "dtype")

    def _operand_code(self, node: Node) -> Code:
        if node.kind is Kind.HOST and node.type is Type.BOOL:
            return self.numbers.boolean(node)
        return self.code(node)

    def _beside(self, operand: Node, user: Node) -> Code:
        """An operand. A float64 scalar must not widen the tensor that it meets."""
        code = self._operand_code(operand)
        wide = operand.kind is Kind.SCALAR and operand.type is Type.NUMBER
        if not wide or user.kind is Kind.SCALAR or self.form(operand).is_number:
            return code
        if operand in self.narrowed:
            return code
        if self.traits.casts and (other := forms.meets_one_variable(user)):
            return method(code, f"to({self.code(other).text}.dtype)")
        return method(code, "to(dtype)")

    def _elementwise(self, node: Node) -> Code:
        op, numbers = node.op, [self.form(arg).is_number for arg in node.args]
        if op == "where" and numbers[0]:
            return self._whole_choice(node)
        args = [self._beside(arg, node) for arg in node.args]
        dtype = "torch.float64" if node.kind is Kind.SCALAR else self.dtype
        if op == "where":
            if node.args[1:] == (ONE, ZERO):
                return method(args[0], f"to({dtype})")
            if numbers[1] and numbers[2]:
                args[1] = self.constant(args[1], dtype)
            return call("torch.where", *args)
        if op in _CLAMPS and any(numbers):
            tensor, bound = reversed(args) if numbers[0] else args
            return method(tensor, f"{_CLAMPS[op]}({bound.text})")
        if op in _FUNCTIONS:
            pairs = zip(args, numbers, strict=True)
            args = [self.constant(x, dtype) if number else x for x, number in pairs]
            return fill(_FUNCTIONS[op], args)
        if op == "pow":
            return Code(f"{args[0].within(9)} ** {args[1].within(7)}", 8)
        if op in COMPARISONS:
            return infix(op, *args)
        if len(args) == 1 and op not in ("neg", "logical_not"):
            return method(args[0], f"{op}()")
        code = fill(OPERATIONS[op].tensor, args)
        return code._replace(strength=code.strength or 4)

    def _whole_choice(self, node: Node) -> Code:
        test, arms = node.args[0], []
        for arm, holds in zip(node.args[1:], (True, False), strict=True):
            with self.numbers.assuming(test, holds):
                arms.append(self._as_tensor(arm, node.kind))
        return choice(self.code(test), *arms)

    def _as_tensor(self, node: Node, kind: Kind) -> Code:
        if kind is Kind.SCALAR:
            return self.scalar_tensor(node)
        code = self.code(node)
        if node.kind is kind:
            return code
        if self.form(node).is_number:
            if kind is Kind.PARAM and not self.lists:
                return call("torch.full_like", self.p, code)
            code = self.constant(code)
        elif kind is Kind.SHAPED:
            code = method(code, "to(dtype)")
        if kind is Kind.SHAPED:
            return (
                method(code, "expand(len(params), *[1] * dims)") if self.lists else code
            )
        if self.lists:
            return call("_spread_each", code, self.p)
        reshaped = node.op == "reshape" and node.args[1].op == "shape"
        return (
            code
            if reshaped and not self.traits.casts
            else call("_spread", code, self.p)
        )

    def _reduction(self, node: Node) -> Code:
        (op, dim), (operand, *computed) = node.attr, node.args
        x = self.code(operand)
        function = "torch.linalg.vector_norm" if op == "norm" else f"torch.{op}"
        if dim is None:
            if self.traits.casts and self.form(operand).dtype != forms.WORKING:
                x = call("_widened", x)
            return method(self._full_reduction(op, x, operand, function), "double()")
        if self.lists and operand.kind is Kind.PARAM:
            x = call("_stack", x, "dims")
        if dim not in (-1, -2) or not self.is_matrix(operand):
            ndim = f"{self.numbers.shaped_like}.ndim"
            along = self.numbers.whole(computed[0]) if computed else repr(dim)
            return call("_along", function, x, along, ndim)
        if op == "norm":
            return call(function, x, f"dim={dim}", "keepdim=True")
        return method(x, f"{op}(dim={dim}, keepdim=True)")

    def _full_reduction(self, op: str, x: Code, operand: Node, function: str) -> Code:
        if not self.lists:
            return call("_norm", x) if op == "norm" else method(x, f"{op}()")
        if operand.kind is Kind.SHAPED:
            return (
                call("_norm_of_each", x)
                if op == "norm"
                else call("_reduce_each", function, x)
            )
        each = call("_norms", x) if op == "norm" else f"[x.{op}() for x in {x.text}]"
        return (
            call("_stack", each, "dims")
            if self.traits.shaped
            else call("torch.stack", each)
        )

    def _matrix(self, node: Node) -> Code:
        code = self.code(node)
        return code if self.is_matrix(node) else call("torch.atleast_2d", code)

    def _matrix_operation(self, node: Node) -> Code:
        op, first = node.op, node.args[0]
        if op == "eye":
            eye = call(
                "torch.eye",
                self.numbers.whole(first),
                "dtype=dtype",
                "device=param.device",
            )
            return (
                method(eye, "expand(len(params), *[1] * (dims - 2), -1, -1)")
                if self.lists
                else eye
            )
        if op == "whole":
            return (
                call("_stack", self.code(first), "dims")
                if self.lists
                else self.code(first)
            )
        if op == "transpose":
            return method(self._matrix(first), "mT")
        if op == "matmul":
            a, b = map(self._matrix, node.args)
            if self.traits.casts:
                return call("_matmul", a, b)
            return infix("matmul", a, b)
        if op == "take":
            x, order = map(self._matrix, node.args)
            return method(x, f"take_along_dim({order.within(9)}.long(), dim=-1)")
        if op in DECOMPOSITIONS:
            return call(f"_{op}", self._matrix(first))
        if op == "argsort":
            return call("_argsort", self.code(first))
        if op not in ("cast", "leading", "reshape"):
            code = call(f"_{op}", *map(self.code, node.args))
            return (
                call("_restacked", code, "dims")
                if self.lists and changes_rank(node)
                else code
            )
        x, second = self.code(first), node.args[1]
        if op == "cast":
            return method(x, f"to(torch.{second.attr})")
        if op == "leading":
            x = x if self.is_matrix(first) else call("torch.atleast_1d", x)
            return Code(f"{x.within(9)}[..., : {self.numbers.whole(second)}]")
        sizes = self.numbers.sizes(second)
        if self.lists:
            return call("_reshape_each", x, sizes)
        return method(x, f"reshape({sizes[1:-1] if len(second.args) > 1 else sizes})")

    def values(self, roots: Sequence[Node]) -> list[Code]:
        """Code for each root of a graph, after `lines` has named what they share."""
        tensors = [root for root in roots if root.kind > Kind.HOST]
        nodes = postorder(tensors, lambda n: () if n in self.known else tensor_args(n))
        uses = use_counts(nodes, tensors, tensor_args)
        need = self.algorithm.guards.needs((root, TRUE) for root in tensors)
        for node in nodes:
            if node in self.known or node.op == "var":
                continue
            self.need[node], self.forms[node] = need[node], self.form(node)
            equation = self.equations_at.get(node, "")
            self.lines += [f"# {equation}"] if equation else []
            # A product that is used once stays with its user, which may be an `addmm`.
            product = node.op in ("mul", "matmul") and node.kind is Kind.SHAPED
            titled = equation and not product and node not in roots
            if node.op != "loop" and (uses[node] > 1 or titled):
                self._name(
                    node, equation.partition(" = ")[0] or self.hints.get(node, "term")
                )
        return list(map(self.code, roots))

    def _name(self, node: Node, hint: str) -> None:
        code, name = self.operation(node), self.names.fresh(hint)
        if self.need[node] is TRUE:
            self.lines.append(f"{name} = {code.text}")
        else:
            guarded = choice(self.numbers.guard(self.need[node]), code, Code("None"))
            self.lines.append(f"{name}: Any = {guarded.text}")
        self.known[node] = Code(name)

    def _rounds(self, node: Node) -> list[str]:
        """Writes a counted loop, and returns the names of the values that it carries."""
        if node in self.carried:
            return self.carried[node]
        loop, (count, *args) = node.attr, node.args
        inner = ExpressionWriter(self.algorithm, self.names, self.numbers)
        inner.lists = self.lists
        ends = {origins[0].equation: value for value, origins in loop.origins.items()}
        inner.equations_at = {
            value: text for text, value in ends.items() if _ASSIGNMENT.match(text)
        }
        carried = []
        for holder, first in zip(loop.carried, args, strict=False):
            if (
                first is self.assigning
                and len(loop.carried) == 1
                and args.count(first) == 1
            ):
                carried.append(self.variable(first))
            else:
                carried.append(self.names.fresh(holder.attr[0]))
                self.lines.append(f"{carried[-1]} = {self.scalar_tensor(first).text}")
            inner.known[holder] = Code(carried[-1])
            inner.forms[holder] = self.form(first)._replace(is_number=False)
        for holder, value in zip(loop.free, args[len(carried) :], strict=True):
            inner.known[holder], inner.forms[holder] = self.code(value), self.form(
                value
            )
            if not inner.known[holder].text.isidentifier():
                name = self.names.fresh(f"{holder.attr[0]}_values")
                self.lines.append(f"{name} = {inner.known[holder].text}")
                inner.known[holder] = Code(name)
        index = "_"
        if loop.index in postorder(loop.results):
            index = self.names.fresh(loop.index.attr[0])
            inner.known[loop.index], inner.forms[loop.index] = Code(index), forms.NUMBER
        inner._settle(loop.carried, loop.results)
        inner.values(loop.results)
        results = [inner.scalar_tensor(result).text for result in loop.results]
        update = f"{', '.join(carried)} = {', '.join(results)}" if carried else "pass"
        rounds = self.numbers.whole(count)
        if self.need.get(node, TRUE) is not TRUE:
            rounds += f" if {self.numbers.guard(self.need[node]).within(1)} else 0"
        self.lines += [
            f"for {index} in range({rounds}):",
            *indented([*inner.lines, update]),
        ]
        self.carried[node] = carried
        for place, holder in enumerate(loop.carried):
            result = make("result", node, attr=place, kind=holder.kind)
            self.forms[result] = inner.forms[holder]
        return carried

    def _settle(self, carried: Sequence[Node], results: Sequence[Node]) -> None:
        """Keeps of each carried value's form only what every round leaves true."""
        while True:
            known = dict(self.forms)
            for node in postorder(results, tensor_args):
                known[node] = forms.form_of(node, known)
            settled = {
                holder: forms.either(self.forms[holder], known[result])
                for holder, result in zip(carried, results, strict=True)
            }
            if all(self.forms[holder] == form for holder, form in settled.items()):
                return
            self.forms |= settled
