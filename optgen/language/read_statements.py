"""From Python statements to equations, choices, loops and checks."""

import ast
import functools
import inspect
from collections.abc import Callable
from dataclasses import replace
from types import FunctionType
from typing import Any

import sympy
from sympy import Expr

from optgen import limits
from optgen.errors import SpecError
from optgen.language.expressions import call, literal, split
from optgen.language.printing import expression_text
from optgen.language.program import (
    SKIP,
    Block,
    Check,
    Choice,
    Equation,
    Repeat,
    Statement,
    assigned,
    walk,
)
from optgen.language.read_expressions import Argument, ExpressionReader, bind
from optgen.language.scope import Budget, Outer, Scope
from optgen.language.source import Source

_REMEDIES: dict[type[ast.AST], str] = {
    ast.While: "`while` has no fixed count; write `for _ in range(count):`",
    ast.Return: "a spec returns nothing; assign the parameter its new value: `p = ...`",
    ast.Raise: "write `assert condition` in place of `raise`",
    ast.Import: "put imports at the top of the file",
    ast.ImportFrom: "put imports at the top of the file",
    ast.FunctionDef: "define a helper at the top of the file",
}
_SPENT = (
    "counts the rounds of the loop on line {}, and has no value after it; give the loop "
    "a name of its own"
)


def _returns(statement: ast.stmt) -> bool:
    return any(isinstance(node, ast.Return) for node in ast.walk(statement))


def _in_round(block: Block, number: int) -> Block:
    """The body of a loop, with its round noted for `inspect`."""

    def marked(each: Statement) -> Statement:
        if isinstance(each, Equation):
            return replace(each, rounds=(number, *each.rounds))
        if isinstance(each, Repeat):
            return replace(each, body=_in_round(each.body, number))
        if isinstance(each, Choice):
            then, otherwise = (
                _in_round(x, number) for x in (each.then, each.otherwise)
            )
            return replace(each, then=then, otherwise=otherwise)
        return each

    return tuple(map(marked, block))


class StatementReader(ExpressionReader):
    """Reads the body of a spec, a patch, a method or a helper."""

    def __init__(self, scope: Scope, budget: Budget) -> None:
        super().__init__(scope, budget)
        self.unpacked: dict[str, tuple[str, ...]] = {}
        self._result: Expr | None = None
        self._checking = False
        """Whether the call being read is a statement, and so need return nothing."""

    def body(self, statements: list[ast.stmt]) -> Block:
        with self.nested() as block:
            for statement in statements:
                with self.located(statement):
                    self._statement(statement)
        return tuple(block)

    def _statement(self, node: ast.stmt) -> None:
        match node:
            case (
                ast.Pass() | ast.Expr(value=ast.Constant()) | ast.AnnAssign(value=None)
            ):
                pass
            case ast.Assign(targets=targets, value=source):
                value = self.value(source)
                if len(targets) > 1:
                    value = self.hold(value, node)
                elif isinstance(targets[0], ast.Name):
                    value = self._just_returned(value)
                for target in targets:
                    self._assign(target, value, source)
            case ast.AnnAssign(target=target, value=ast.expr() as source):
                self._assign(target, self.value(source), source)
            case ast.AugAssign(target=target, op=op, value=source):
                value = call(self.operator(op), self.value(target), self.value(source))
                self._assign(target, value, source, in_place=True)
            case ast.If():
                self._choice(node, self.body, [])
            case ast.For(orelse=[]):
                self._loop(node)
            case ast.Assert(test=test, msg=message):
                self.budget.spend(statements=1)
                position = self.scope.source.position(test)
                self.block.append(
                    Check(self.value(test), self._message(message), position)
                )
            case ast.Expr(value=source):
                self._call_for_effect(source)
            case _:
                default = "this statement is not in the spec language"
                raise SpecError(_REMEDIES.get(type(node), default))

    def _just_returned(self, value: Expr) -> Expr:
        """In `x = helper(...)`, what the helper returns needs no name of its own."""
        last = self.block[-1] if self.block else None
        name = getattr(value, "name", "")
        if (
            isinstance(last, Equation)
            and last.target == name
            and name.endswith(".return")
        ):
            self.block.pop()
            return last.value
        return value

    def _call_for_effect(self, node: ast.expr) -> None:
        """`skip()`, or a helper that asserts or skips."""
        start, self._checking = len(self.block), True
        value, self._checking = self.value(node), False
        if value == call("skip"):
            self.hold(value, node, SKIP)
            return
        added = tuple(self.block[start:])
        checks = any(isinstance(s, Check) for s in walk(added))
        if value != literal(None) or not (checks or SKIP in assigned(added)):
            raise SpecError("this value is not used; write `name = ...`")

    def _assign(
        self, target: ast.expr, value: Expr, source: ast.expr, **how: Any
    ) -> None:
        position = self.scope.source.position(source)
        if isinstance(target, ast.Name):
            meaning = self.scope.bound.get(target.id)
            if isinstance(meaning, Expr) and not meaning.is_Symbol:
                how_to = "assign a part" if meaning.args else "use another name"
                message = f"`{target.id}` cannot be assigned here; {how_to}"
                raise self.scope.source.error(target, message)
            self.add(Equation(self.scope.define(target.id), value, position, **how))
            return
        if isinstance(target, ast.Subscript) and self._is_part(target):
            self.add(Equation(self.item(target).name, value, position, **how))
            return
        if not isinstance(target, ast.Tuple | ast.List):
            message = "only a name can be assigned; to choose elements write `a if test else b`, or `put(x, order, values)`"
            raise self.scope.source.error(target, message)
        if not all(isinstance(element, ast.Name) for element in target.elts):
            raise self.scope.source.error(
                target, "unpack into plain names: `a, b = ...`"
            )
        count = len(target.elts)
        kind, items = split(value)
        names = tuple(map(ast.unparse, target.elts))
        symbols = [
            self.scope.bound.get(n) or sympy.Symbol(self.scope.symbol(n)) for n in names
        ]
        if kind == "tuple":
            if len(items) != count:
                raise SpecError(f"{len(items)} values cannot be given to {count} names")
            # An item that reads an earlier target is saved first, so `a, b = b, a` swaps.
            parts = [
                (
                    self.hold(item, source)
                    if item.free_symbols & set(symbols[:i])
                    else item
                )
                for i, item in enumerate(items)
            ]
        else:
            if kind == "symbol":
                self.unpacked.setdefault(items[0], names)
            is_plain = isinstance(source, ast.Name) and source.id not in names
            if kind != "shape" and not is_plain:
                # Held under the names of its parts, so that it prints as it was written.
                label = ", ".join(map(expression_text, symbols)) + "," * (count == 1)
                how["whole"] = value
                value = self.hold(value, source, self.budget.prefix("_") + label)
            parts = [
                call("item", value, literal(i), literal(count)) for i in range(count)
            ]
        for element, part in zip(target.elts, parts, strict=True):
            self._assign(element, part, source, **how)

    def _is_part(self, node: ast.Subscript) -> bool:
        meaning = self.scope.bound.get(getattr(node.value, "id", ""))
        return isinstance(meaning, Expr) and split(meaning)[0] == "parts"

    def _choice(
        self,
        node: ast.If,
        read: Callable[[list[ast.stmt]], Block],
        rest: list[ast.stmt],
    ) -> None:
        self.budget.spend(statements=1)
        scope, test = self.scope, self.value(node.test)
        before, spent = set(scope.defined), dict(scope.spent)
        then = read(node.body + rest)
        after_then, scope.defined = scope.defined, before
        spent_in_then, scope.spent = scope.spent, spent
        otherwise = read(node.orelse + rest)
        scope.spent |= spent_in_then
        for name in after_then ^ scope.defined:
            scope.partly_defined[name] = (
                f"is set in only one branch of the `if` on line {node.lineno}; set it "
                "in the other too, or before the `if`"
            )
        scope.defined &= after_then
        self.block.append(
            Choice(test, then, otherwise, scope.source.position(node.test))
        )

    def _loop(self, node: ast.For) -> None:
        with self.located(head := node.iter):
            if isinstance(head, ast.Call) and self.meaning(head.func) == Outer(range):
                return self._over_range(node, list(map(self.value, head.args)))
            values = self.value(head)
            kind, items = split(values)
            if kind == "dims":
                return self._over_dimensions(node, items[0])
            if kind == "tuple":
                held = [self.hold(i, node.iter) if i.free_symbols else i for i in items]
                return self._unrolled(node, held)
            if kind == "split" and split(items[1])[0] == "tuple":
                whole, count = self.hold(values, node.iter), len(items[1].args)
                parts = [call("item", whole, literal(i)) for i in range(count)]
                return self._unrolled(node, parts)
            table = values if values.is_Symbol else self.hold(values, node.iter)
            return self._counted(node, call("len", table), table)

    def _over_range(self, node: ast.For, bounds: list[Expr]) -> None:
        if len(bounds) == 1 and bounds[0].free_symbols:
            return self._counted(node, bounds[0])
        if len(bounds) == 1 and split(bounds[0])[0] == "len":
            bounds = [literal(len(bounds[0].args[0].args))]
        # Arithmetic such as `Min(5, 2) - 1` is worked out only after reading.
        if (
            len(bounds) == 1
            and not bounds[0].is_number
            and bounds[0].atoms(sympy.Number)
        ):
            return self._counted(node, bounds[0])
        values = [bound.evalf() if bound.is_number else bound for bound in bounds]
        whole = all(v.is_Number and float(v).is_integer() for v in values)
        if not whole or not 1 <= len(values) <= 3 or values[2:] == [0]:
            raise SpecError("`range` takes whole constants, or one hyperparameter")
        rounds = range(*map(int, values))[: limits.UNROLLED + 1]
        return self._unrolled(node, list(map(literal, rounds)))

    def _unrolled(self, node: ast.For, rounds: list[Expr]) -> None:
        if len(rounds) > limits.UNROLLED:
            raise SpecError(
                f"a constant loop is unrolled, and the limit is {limits.UNROLLED} "
                "rounds; make the count a hyperparameter"
            )
        for number, value in enumerate(rounds, 1):
            self.budget.spend(terms=1)
            if ast.unparse(node.target) != "_" or "_" in self.scope.loaded:
                counts = isinstance(node.target, ast.Name)
                self._assign(node.target, value, node.iter, implied=counts)
            self.block.extend(_in_round(self.body(node.body), number))

    def _counted(self, node: ast.For, count: Expr, table: Expr | None = None) -> None:
        """A loop over a range, or over the rows of a table, whose length is not yet known."""
        scope, before = self.scope, set(self.scope.defined)
        if table is not None:
            index = self.budget.private("row")
        elif isinstance(node.target, ast.Name):
            index = scope.define(node.target.id)
        else:
            raise SpecError("a loop over `range` takes one name")
        with self.nested() as body:
            if table is not None:
                row = call("item", table, sympy.Symbol(index))
                self._assign(node.target, row, node.iter)
            body += self.body(node.body)
        for name in scope.defined - before:
            scope.partly_defined[name] = (
                f"is set only in the loop on line {node.lineno}, which may not run; "
                "set it before the loop"
            )
        scope.defined = before
        if table is None:
            scope.spent[ast.unparse(node.target)] = _SPENT.format(node.lineno)
        position = scope.source.position(node.iter)
        self.block.append(Repeat(index, count, _in_round(tuple(body), 0), position))

    def _over_dimensions(self, node: ast.For, tensor: Expr) -> None:
        """Unrolled, with the index as a constant, and each round under a test of `ndim`."""
        scope, name = self.scope, ast.unparse(node.target)
        if not isinstance(node.target, ast.Name) or name in scope.bound:
            raise SpecError("a loop over `dims` takes one name of its own")
        ndim, position = call("ndim", tensor), scope.source.position(node.iter)
        self.budget.over_dimensions = self.budget.over_dimensions or position
        scope.spent.pop(name, None)
        for dim in range(limits.DIMENSIONS):
            scope.bound[name] = literal(dim)
            body = _in_round(self.body(node.body), dim + 1)
            test = call("gt", ndim, literal(dim))
            self.block += [Choice(test, body, (), position)] if dim else body
        del scope.bound[name]
        scope.spent[name] = _SPENT.format(node.lineno)

    def _message(self, node: ast.expr | None) -> tuple[str | Expr, ...]:
        if node is None:
            return ()
        parts = node.values if isinstance(node, ast.JoinedStr) else [node]
        values = [
            self.value(p.value if isinstance(p, ast.FormattedValue) else p)
            for p in parts
        ]
        return tuple(split(v)[1][0] if split(v)[0] == "text" else v for v in values)

    def inline(
        self, function: FunctionType, args: list[Argument], named: dict[str, Argument]
    ) -> Expr:
        name = function.__name__
        if function in self.scope.callers:
            raise SpecError(f"`{name}` calls itself; write a `for` loop in its place")
        source = Source.of(function)
        tree = source.tree
        if tree.args.vararg or tree.args.kwarg:
            raise source.error(tree, "a helper cannot take `*args` or `**kwargs`")
        given = bind(function, args, named)
        scope = Scope(source, tree, self.budget.prefix(name.strip("<>")))
        scope.callers = (*self.scope.callers, function)
        scope.rename = functools.cache(self.budget.private)
        helper = StatementReader(scope, self.budget)
        for argument, declared in inspect.signature(function).parameters.items():
            meaning = given.get(argument, Outer(declared.default))
            if argument in scope.assigned or _is_compound(meaning):
                helper.hold(self.as_value(meaning), tree, scope.define(argument))
            else:
                scope.bound[argument] = meaning
        if isinstance(tree, ast.Lambda):
            body: list[ast.stmt] = [ast.copy_location(ast.Return(tree.body), tree.body)]
        else:
            body = tree.body
        if self._checking and not any(map(_returns, body)):
            self.block.extend([*helper.block, *helper.body(body)])
            return literal(None)
        self.block.extend([*helper.block, *helper._until_return(body)])
        return helper._result

    def _until_return(self, statements: list[ast.stmt]) -> Block:
        """A helper's body. What follows an early `return` moves into the other branch."""
        with self.nested() as block:
            for index, node in enumerate(statements):
                with self.located(node):
                    if isinstance(node, ast.Return) and node.value is not None:
                        self._return(self.value(node.value), node.value)
                        break
                    if isinstance(node, ast.If) and _returns(node):
                        self._choice(node, self._until_return, statements[index + 1 :])
                        break
                    if _returns(node):
                        raise SpecError("a helper returns a value, outside any loop")
                    self._statement(node)
            else:
                message = "this helper must return a value on every path"
                raise self.scope.source.error(self.scope.tree, message)
        return tuple(block)

    def _return(self, value: Expr, node: ast.expr) -> None:
        kind, items = split(value)
        name = self.scope.prefix + "return"
        if kind == "tuple":
            # Only several `return`s need common names for what has a name already.
            alone = sum(type(n) is ast.Return for n in ast.walk(self.scope.tree)) < 2
            parts = [
                x if alone and x.is_Symbol else self.hold(x, node, f"{name}#{i}")
                for i, x in enumerate(items)
            ]
            result = call("tuple", *parts)
        else:
            result = self.hold(value, node, name)
        if self._result not in (None, result):
            raise SpecError("every `return` of a helper must give as many values")
        self._result = result


MakeReader = Callable[[Scope, Budget], StatementReader]
"""`explain` has a reader of its own, which leaves helpers and loops as they were written."""


def _is_compound(meaning: Argument) -> bool:
    if isinstance(meaning, Outer) or split(meaning)[0] == "parts":
        return False
    return bool(meaning.args and meaning.free_symbols)
