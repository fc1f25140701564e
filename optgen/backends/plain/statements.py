"""The body of the single-tensor or the foreach function: the equations, in place."""

import itertools
import re
from collections import defaultdict

from optgen.backends.code import Code, indented
from optgen.backends.inplace import OUTSIDE, Argument, InPlaceWriter
from optgen.backends.plain import forms
from optgen.backends.plain.expressions import ExpressionWriter, call, method
from optgen.backends.plain.forms import Form, Rank
from optgen.backends.plain.numbers import Numbers
from optgen.ir import build
from optgen.ir.nodes import ONE, ZERO, Kind, Node, Type
from optgen.ir.stages import from_kernel
from optgen.ir.statements import (
    Body,
    Branch,
    Let,
    Note,
    Step,
    live_after_each,
)
from optgen.operations import DECOMPOSITIONS, MATRIX_OPERATIONS

_FIRST_BINDING = re.compile("\0(.*?)\0")
"""Marks a place for an annotation. Users' text reaches the code only with escapes."""


def may_be_view(node: Node) -> bool:
    """Whether the result of `node` may share the memory of an operand."""
    if node.op == "cast":
        return node.args[1].attr not in ("bfloat16", "float16")
    if node.op == "result":
        return node.args[0].op not in DECOMPOSITIONS
    if node.op in MATRIX_OPERATIONS:
        return MATRIX_OPERATIONS[node.op].is_view
    return node.op in ("whole", "spread", "lift", "fit", "where", "loop")


def without_echoes(lines: list[str]) -> list[str]:
    """Drops each equation whose code, on the next line, reads just the same."""
    pairs = itertools.pairwise([*lines, ""])
    return [line for line, below in pairs if line.strip() != f"# {below.strip()}"]


class StatementWriter(InPlaceWriter, ExpressionWriter):
    def __init__(self, numbers: Numbers, lists: bool) -> None:
        super().__init__(numbers.traits.algorithm, numbers, lists, numbers.names)
        self.bound = set(self.declared)
        """The names that are set on every path to here."""
        self._types: dict[str, set[str]] = defaultdict(set)
        self._outlives_operands, self._is_number = True, False
        for slot in self.algorithm.small_slots:
            if slot.shared or slot in self.traits.number_states:
                self.forms[slot.variable] = forms.NUMBER
            elif slot.variable.kind is Kind.SHAPED:
                own = (
                    Rank.MATRIX
                    if slot.sizes
                    and slot.sizes.op == "tuple"
                    and len(slot.sizes.args) > 1
                    else Rank.UNKNOWN
                )
                rank = own if slot.sizes else Rank.LIKE_PARAM
                self.forms[slot.variable] = Form(False, rank, forms.WORKING)

    def equations(self) -> list[str]:
        self.name_targets(self.traits.body)
        self._body(self.traits.body, frozenset(self.algorithm.results))

        def annotation(marked: re.Match[str]) -> str:
            return ": Any" if len(self._types[marked[1]]) > 1 else ""

        return without_echoes([_FIRST_BINDING.sub(annotation, x) for x in self.lines])

    def _body(self, body: Body, live: frozenset[Node]) -> None:
        for step, after in zip(body, live_after_each(body, live), strict=True):
            self._step(step, after)

    def _step(self, step: Step, live: frozenset[Node]) -> None:
        if isinstance(step, Note):
            self.lines.append(f"# {step.equation}")
        elif isinstance(step, Branch):
            self._branch(step, live)
        else:
            self.lines += [f"# {comment}" for comment in step.comments]
            if self._is_chosen_by_number(step.value):
                test, *arms = step.value.args
                then, otherwise = ((Let(step.target, arm),) for arm in arms)
                self._branch(Branch(test, then, otherwise), live)
            else:
                self._let(step, live)

    def _is_chosen_by_number(self, node: Node) -> bool:
        """Whether Python can choose between two tensors, by a state that is a number."""
        kinds = [arg.kind for arg in node.args] if node.op == "where" else []
        between_tensors = kinds == [Kind.SCALAR, Kind.PARAM, Kind.PARAM]
        return between_tensors and self.form(node.args[0]).is_number

    def _let(self, let: Let, live: frozenset[Node]) -> None:
        self.assigning, self.carried = let.target, {}
        if self.algorithm.is_skip(let.value):
            return self._skip(let.value.args[0])
        self._is_number = self.form(let.value).is_number
        super()._let(let, live)
        self.forms[let.target] = self.form(let.value)

    def _skip(self, flag: Node) -> None:
        """Only parameters that agree in this share a call."""
        self.known = {}
        lines = [
            f"skipped.{'extend(params)' if self.lists else 'append(param)'}",
            "return",
        ]
        if flag is not ONE:
            test = flag.args[0] if flag.args[1:] == (ONE, ZERO) else flag
            code = self.code(test)
            if self.lists and not self.form(test).is_number:
                code = method(code, "any()")
            lines = [f"if {code.text}:", *indented(lines)]
        self.lines += lines

    def _branch(self, branch: Branch, live: frozenset[Node]) -> None:
        outer, before = self.lines, (self.borrowed, self.forms, self.bound)
        self.known = {}
        negation = build.elementwise("logical_not", branch.test)
        test, opposite, arms = self.code(branch.test), self.code(negation), []
        for body, holds in ((branch.then, True), (branch.otherwise, False)):
            self.lines, self.bound = [], set(before[2])
            self.borrowed, self.forms = dict(before[0]), dict(before[1])
            with self.numbers.assuming(branch.test, holds):
                self._body(body, live)
            arms.append((self.lines, self.borrowed, self.forms, self.bound))
        (then, lent_a, forms_a, bound_a), (otherwise, lent_b, forms_b, bound_b) = arms
        self.borrowed = {
            name: lent_a.get(name, frozenset()) | lent_b.get(name, frozenset())
            for name in lent_a | lent_b
        }
        merged = {}
        for node in [node for node in forms_a | forms_b if node in live]:
            merged[node] = forms.either(
                forms.form_of(node, forms_a), forms.form_of(node, forms_b)
            )
            for self.lines, self.forms in ((then, forms_a), (otherwise, forms_b)):
                if self.form(node).is_number and not merged[node].is_number:
                    self._assign(
                        self.variable(node), self.scalar_tensor(node).text, "tensor"
                    )
        self.lines, self.forms, self.bound = outer, merged, bound_a & bound_b
        if not _has_code(then):
            test, then, otherwise = opposite, otherwise, []
        if _has_code(then):
            self.lines += [f"if {test.text}:", *indented(then), *_else(otherwise)]

    def _bind(self, name: str, text: str, kind: Kind = Kind.PARAM) -> None:
        if kind is Kind.PARAM:
            self.holding.add(name)
            made_by = "tuple" if text.startswith("torch._foreach_") else "list"
            self._assign(name, text, made_by if self.lists else "tensor")
        elif self._is_number:
            # An int in one place may be a float in the next.
            self._assign(name, text, text)
        else:
            self._assign(name, text, "tensor")

    def _assign(self, name: str, text: str, type_name: str) -> None:
        self._types[name].add(type_name)
        mark = "" if name in self.declared else f"\0{name}\0"
        self.declared.add(name)
        self.bound.add(name)
        if name != text:
            self.lines.append(f"{name}{mark} = {text}")

    def _release(self) -> None:
        """All parameters wait at a total at once, so what each keeps there adds up."""
        if dead := self._dead():
            self.lines.append(f"del {', '.join(dead)}")
            self.bound -= set(dead)

    def _dead(self) -> list[str]:
        return sorted(self.holding & self.bound - self.live - self.homes)

    def operation(self, node: Node) -> Code:
        outer = self._outlives_operands
        self._outlives_operands = outer and may_be_view(node)
        if node.op == "total":
            code = self._total(node)
        elif from_kernel(node):
            code = self._crossing(node)
        else:
            code = ExpressionWriter.operation(self, node)
        self._outlives_operands = outer
        return code

    def _tensor(self, node: Node) -> Argument:
        outer, self._outlives_operands = self._outlives_operands, True
        if node.op == "draw":
            operand = self._new_result(self.draw(node).text)
        else:
            operand = super()._tensor(node)
        self._outlives_operands = outer
        return operand

    def _crossing(self, node: Node) -> Code:
        """A tensor like the parameter, as it enters a reduction or a matrix operation.

        It stays unread until the statement ends, so nothing overwrites it before then.
        """
        source = node.args[0]
        if node.op == "reduce" and source.op == "square" and source.args[0].op == "var":
            name = self.variable(source.args[0])
            squares = (
                self._call("mul", [name, name]) if self.lists else f"{name}.square()"
            )
            operand = Argument(squares, "result")
        else:
            operand = self._tensor(source)
        self.known[source] = Code(operand.text)
        code = ExpressionWriter.operation(self, node)
        del self.known[source]
        is_view = node.op == "whole" and self._outlives_operands and not self.lists
        return (
            method(code, "clone()") if is_view and self._may_change(operand) else code
        )

    def _may_change(self, operand: Argument) -> bool:
        name = operand.text
        if name in self.homes:
            return True
        if operand.role != "variable":
            return False
        return (
            self.borrowed[name] != OUTSIDE
            if name in self.borrowed
            else name in self.live
        )

    def _total(self, node: Node) -> Code:
        op, scope = self.algorithm.totals[node.attr]
        share = self.scalar_tensor(node.args[0])
        if self.lists and node.args[0].op != "reduce":
            share = method(share, "flatten().expand(len(params))")
        text = method(share, f"{op}()").text if self.lists else share.text
        if self.lists or self._dead():
            name = self.names.of("share", "share")
            self._assign(name, text, "tensor")
            text = name
        if self.traits.simple_totals:
            return Code(f"yield {text}")
        among = ["id(group)"] if scope == "group" else []
        return Code(
            f"yield {call('_Total', str(node.attr), f'torch.{op}', text, *among).text}"
        )

    def _operand(self, node: Node) -> Argument:
        if node.kind is Kind.PARAM:
            return self._tensor(node)
        code = self._operand_code(node)
        if not self.form(node).is_number:
            if self.lists:
                code = call("_one_for_each", code, self.p)
            elif node.type is not Type.BOOL:
                code = method(code, "to(dtype)")
        return Argument(code.text, "scalar")

    def _by_tensor(self, node: Node) -> Argument:
        """An operation that has no `_foreach` form, with the conditions inside it."""
        leaves = [leaf for leaf in _leaves(node) if not self.form(leaf).is_number]
        operands = self._operands(leaves)
        self._consume(operands)
        elements: dict[str, str] = {}
        for leaf, operand in zip(leaves, operands, strict=True):
            text = operand.text
            if self.lists:
                hint = f"{text}_i" if text.isidentifier() else "scalar"
                text = elements.setdefault(text, self.names.of(("element", text), hint))
            self.known[leaf] = Code(text)
        self.narrowed = set(leaves)
        text = self._elementwise(node).text
        self.narrowed = set()
        for leaf in leaves:
            self.known.pop(leaf, None)
        if self.lists:
            lists = ", ".join(elements)
            source = f"zip({lists}, strict=True)" if len(elements) > 1 else lists
            text = f"[{text} for {', '.join(elements.values())} in {source}]"
        return self._new_result(text)


def _leaves(node: Node) -> list[Node]:
    found = []
    for arg in node.args:
        is_condition = (
            arg.kind is Kind.PARAM and arg.type is Type.BOOL and arg.op != "var"
        )
        found += _leaves(arg) if is_condition else [arg]
    return found


def _has_code(lines: list[str]) -> bool:
    return any(not line.startswith("#") for line in lines)


def _else(lines: list[str]) -> list[str]:
    if not _has_code(lines):
        return []
    outermost = [line for line in lines[1:] if not line.startswith(" ")]
    if lines[0].startswith("if ") and all(
        x.startswith(("elif ", "else:")) for x in outermost
    ):
        return [f"el{lines[0]}", *lines[1:]]
    return ["else:", *indented(lines)]
