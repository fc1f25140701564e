"""Compiles a spec's functions from their own text, as Python that works on tensors.

The text changes only where Python cannot go element by element, or would change a
tensor in place. Precedence, order, scopes, calls, loops and unpacking stay Python's.
"""

import ast
import builtins
import copy
import functools
import inspect
import linecache
from types import FunctionType, ModuleType

import sympy

from tests.compiler import python_names as names

_HOOKS = {
    "_choose": names.choose, "_both": names.both, "_either": names.either,
    "_negation": names.negation, "_counted": names.counted, "_matmul": names.matmul,
    "_transpose": names.OPTGEN["transpose"], "_locals": locals,
}  # fmt: skip


def statement(text):
    return ast.parse(text).body[0]


def assigned_names(node):
    return {
        name.id
        for name in ast.walk(node)
        if isinstance(name, ast.Name) and isinstance(name.ctx, ast.Store)
    }


def _call(name, *args):
    return ast.Call(ast.Name(name, ast.Load()), list(args), [])


def _later(node):
    return ast.Lambda(ast.arguments([], [], None, [], [], None, []), node)


class _ForTensors(ast.NodeTransformer):
    def __init__(self, stored):
        self.stored, self.draws = stored, 0

    def visit_IfExp(self, node):
        self.generic_visit(node)
        return _call("_choose", node.test, _later(node.body), _later(node.orelse))

    def visit_BoolOp(self, node):
        self.generic_visit(node)
        name = "_both" if isinstance(node.op, ast.And) else "_either"
        return functools.reduce(lambda a, b: _call(name, a, _later(b)), node.values)

    def visit_UnaryOp(self, node):
        self.generic_visit(node)
        return _call("_negation", node.operand) if type(node.op) is ast.Not else node

    def visit_Compare(self, node):
        self.generic_visit(node)
        lefts = [node.left, *node.comparators[:-1]]
        links = [
            _call("_counted", ast.Compare(left, [op], [right]))
            for left, op, right in zip(lefts, node.ops, node.comparators, strict=True)
        ]
        return functools.reduce(lambda a, b: _call("_both", a, _later(b)), links)

    def visit_BinOp(self, node):
        self.generic_visit(node)
        is_product = isinstance(node.op, ast.MatMult)
        return _call("_matmul", node.left, node.right) if is_product else node

    def visit_Attribute(self, node):
        self.generic_visit(node)
        return _call("_transpose", node.value) if node.attr == "T" else node

    def visit_Call(self, node):
        self.generic_visit(node)
        if getattr(node.func, "id", None) == "first":
            node.args = [ast.Constant(node.args[0].id)]
        if getattr(node.func, "id", None) in ("rand", "randn"):
            self.draws += 1
            node.args.insert(0, ast.Constant(self.draws))
        return node

    def visit_AugAssign(self, node):
        value = ast.BinOp(ast.Name(node.target.id, ast.Load()), node.op, node.value)
        return self.visit(ast.Assign([node.target], value))

    def visit_Assign(self, node):
        """The parameter and the states keep their shapes, whatever is assigned to them."""
        self.generic_visit(node)
        kept = sorted(assigned_names(node) & self.stored)
        return [node, *(statement(f"{x} = _fitted({x!r}, {x})") for x in kept)]


@functools.lru_cache(maxsize=8)
def _definitions(text):
    found = {}
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.FunctionDef | ast.Lambda):
            line = min(x.lineno for x in [node, *getattr(node, "decorator_list", [])])
            found[getattr(node, "name", "<lambda>"), line] = node
    return found


def definition_of(function):
    """The function's own text, as a `def` with no decorator and no default."""
    code = function.__code__
    text = "".join(linecache.getlines(code.co_filename))
    node = copy.deepcopy(_definitions(text)[code.co_name, code.co_firstlineno])
    plain = statement("def function(): pass")
    plain.body = [ast.Return(node.body)] if type(node) is ast.Lambda else node.body
    plain.args.args = [ast.arg(x.arg) for x in node.args.args]
    plain.args.kwonlyargs = [ast.arg(x.arg) for x in node.args.kwonlyargs]
    plain.args.kw_defaults = [None for _ in node.args.kwonlyargs]
    return plain


class Translator:
    """`running` holds the names and hooks that depend on the step that is running."""

    def __init__(self, running):
        self.running = running
        self._helpers = {}

    def equations(self, function, stored, definition=None):
        """A spec, a patch or a method, which returns all its names' last values."""
        definition = definition or definition_of(function)
        definition.body.append(statement("return _locals()"))
        return self._compiled(function, definition, stored)

    def value(self, value):
        """What stands for a value that a function finds outside itself."""
        if isinstance(value, ModuleType):
            return _Module(value, self)
        if isinstance(value, sympy.Lambda):
            return lambda *args: names.evaluated(
                value.expr, dict(zip(value.variables, args, strict=True))
            )
        for name, meaning in names.SYMPY.items():
            if value is getattr(sympy, name):
                return meaning
        if not isinstance(value, FunctionType):
            return value
        if value.__module__.startswith("optgen.language"):
            return (names.OPTGEN | self.running)[value.__name__]
        if value not in self._helpers:
            self._helpers[value] = self._compiled(value, definition_of(value), set())
        return self._helpers[value]

    def _compiled(self, function, definition, stored):
        outer = function.__globals__ | inspect.getclosurevars(function).nonlocals
        used = {x.id for x in ast.walk(definition) if isinstance(x, ast.Name)}
        used -= {*function.__code__.co_varnames, *function.__code__.co_cellvars}
        scope = (
            {"__builtins__": vars(builtins) | names.BUILTINS} | _HOOKS | self.running
        )
        scope |= {name: self.value(outer[name]) for name in used & set(outer)}
        module = ast.Module([_ForTensors(stored).visit(definition)], [])
        for node in ast.walk(module):  # Added statements have no place of their own.
            node.lineno = node.end_lineno = getattr(node, "lineno", 1)
            node.col_offset = node.end_col_offset = 0
        exec(compile(module, function.__code__.co_filename, "exec"), scope)
        compiled = scope.pop("function")
        compiled.__defaults__ = function.__defaults__
        compiled.__kwdefaults__ = function.__kwdefaults__
        return compiled


class _Module:
    def __init__(self, module, translator):
        self._module, self._translator = module, translator

    def __getattr__(self, name):
        return self._translator.value(getattr(self._module, name))
