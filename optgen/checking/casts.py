"""Turns casts off. Through a 16-bit cast, rounding hides an error of a few percent."""

import dataclasses
from typing import Any

import sympy
import torch
from torch import Tensor

from optgen.checking.torch_private import TorchDispatchMode, tree_leaves
from optgen.language.expressions import literal, python_value
from optgen.language.program import (
    Program,
    expression_of,
    rewritten,
    walk,
    with_expression,
)


def _cast_dtype(expr: sympy.Expr) -> torch.dtype | None:
    """What `expr` casts to, if it is a cast."""
    is_cast = getattr(expr.func, "__name__", "") == "cast"
    return getattr(torch, python_value(expr.args[1])) if is_cast else None


def narrowing(program: Program, dtype: torch.dtype) -> set[torch.dtype]:
    """The dtypes narrower than `dtype` that the spec casts to."""
    roots = map(expression_of, walk(program.body))
    exprs = (expr for root in roots for expr in sympy.preorder_traversal(root))
    dtypes = filter(None, map(_cast_dtype, exprs))
    return {each for each in dtypes if each.itemsize < dtype.itemsize}


def without_casts(program: Program, dtype: torch.dtype) -> Program:
    """`program`, casting to `dtype` wherever it casts to a narrower one."""
    narrow = narrowing(program, dtype)

    def widened(expr: Any) -> Any:
        if not expr.args:
            return expr
        args = list(map(widened, expr.args))
        if _cast_dtype(expr) in narrow:
            args[1] = literal(str(dtype).removeprefix("torch."))
        return expr.func(*args, evaluate=False)

    if not narrow:
        return program
    body = rewritten(
        program.body, lambda s: with_expression(s, widened(expression_of(s)))
    )
    return dataclasses.replace(program, body=body)


class CastsOff(TorchDispatchMode):
    """Gives `dtype` to any code that asks torch for a narrower one.

    Attributes:
        asked: The narrower dtypes that it asked for.
        is_complete: False once a narrower tensor has been used all the same.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype
        self.asked: set[torch.dtype] = set()
        self.is_complete = True

    def _is_narrow(self, dtype: Any) -> bool:
        return (
            isinstance(dtype, torch.dtype)
            and dtype.is_floating_point
            and dtype.itemsize < self.dtype.itemsize
        )

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        # Empty memory may go to a kernel of the class's own, which knows its format.
        if self._is_narrow(kwargs.get("dtype")) and "empty" not in func.__name__:
            self.asked.add(kwargs["dtype"])
            kwargs["dtype"] = self.dtype
        for x in tree_leaves(args):
            if isinstance(x, Tensor) and self._is_narrow(x.dtype):
                self.asked.add(x.dtype)
                # A step count is often made in float32, which holds it exactly.
                self.is_complete &= x.numel() == 1 and x.dtype is torch.float32
        return func(*args, **kwargs)
