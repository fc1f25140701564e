"""`@optimizer` and `@patch`: how a function becomes a spec."""

import dataclasses
import dis
import inspect
import sys
import warnings
from collections.abc import Callable
from types import FrameType
from typing import Any, overload

from optgen.errors import SpecError, suggestion
from optgen.language.declarations import Conventions, Definition, Patch
from optgen.language.program import Program
from optgen.language.source import Source


class Spec(Definition):
    """An optimizer's equations, ready to be patched, built or generated."""

    _built: tuple[Program, type] | None = None

    def patched(self, *patches: Patch, name: str | None = None) -> "Spec":
        """This spec with the patches' equations put in, in order.

        It is named `name`, or else after the variable to which it is assigned.
        """
        for candidate in patches:
            if not isinstance(candidate, Patch):
                raise SpecError(
                    f"`patched` takes functions marked with `@patch(after=...)`, not {candidate!r}"
                )
        if name is not None and not isinstance(name, str):
            raise SpecError(f"`name` must be a string, not {name!r}")
        caller = sys._getframe(1)
        chosen = name if name is not None else _assigned_variable(caller)
        stand_in = "".join(p.name.title().replace("_", "") for p in patches) + self.name
        return Spec(
            stand_in if chosen is None else chosen,
            self.source,
            self.conventions,
            self.patches + patches,
            _home(caller),
            named=chosen is not None,
        )

    def build(self) -> type:
        """The optimizer class, compiled in this process with no files.

        It is compiled again if a helper or a constant has been redefined since.
        """
        from optgen.compiler import analyse, build_class  # A spec file needs no Jinja.

        if self._built is None or not self._built[0].is_current():
            algorithm = analyse(self)
            for warning in algorithm.warnings:
                warnings.warn(warning, stacklevel=2)
            self._built = algorithm.program, build_class(algorithm.program)
        return self._built[1]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError(
            f"{self.name} is a spec; `{self.name}.build()` gives its optimizer class"
        )

    def __repr__(self) -> str:
        return f"<spec {self.name}>"


def _home(frame: FrameType | None) -> str:
    """The module whose top-level code is running."""
    while frame is not None and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    return frame.f_globals.get("__name__", "") if frame else ""


def _assigned_variable(frame: FrameType) -> str | None:
    """The variable in which `frame` is about to store the result of its call."""
    if frame.f_code.co_name != "<module>" and frame.f_back is not None:
        loading = _home(frame).endswith(".__spec_file__")
        if loading:  # A factory's local name is not the name that the file gives.
            return None
    for instruction in dis.get_instructions(frame.f_code):
        if instruction.offset > frame.f_lasti and instruction.opname not in (
            "EXTENDED_ARG",
            "CALL",
        ):
            if instruction.opname.startswith(
                ("STORE_NAME", "STORE_FAST", "STORE_GLOBAL")
            ):
                stored = instruction.argval
                name = str(stored[0] if isinstance(stored, tuple) else stored)
                # Tools that rewrite code, as pytest does, make up variables.
                return name if name.isidentifier() else None
            break
    return None


@overload
def optimizer(function: Callable[..., Any], /) -> Spec: ...
@overload
def optimizer(**conventions: Any) -> Callable[[Callable[..., Any]], Spec]: ...
def optimizer(function: Any = None, /, **conventions: Any) -> Any:
    """Marks a function as a spec. See `Conventions` for the keywords."""
    known = [field.name for field in dataclasses.fields(Conventions)]
    for key in conventions:
        if key not in known:
            raise SpecError(f"`@optimizer` has no `{key}`{suggestion(key, known)}")
    habits = Conventions(**conventions)

    def define(function: Any) -> Spec:
        source = Source.of(function)
        return Spec(
            function.__name__, source, habits, home=_home(inspect.currentframe())
        )

    return define if function is None else define(function)


def patch(
    function: Any = None,
    /,
    *,
    after: str | None = None,
    replaces: str | tuple[str, ...] = (),
    paper: str = "",
    methods: tuple[Callable[..., Any], ...] = (),
    discards: bool = False,
) -> Callable[[Callable[..., Any]], Patch]:
    """Marks a function as equations to go into other specs.

    Args:
        after: The name after whose last assignment they go; "g" puts them first, and
            "p" after the step.
        replaces: Hyperparameters whose work the patch takes over. The base sees 0.
        paper: A citation or a link.
        methods: Functions that become methods of the class, as in `@optimizer`.
        discards: Says that it computes `after` afresh, so no patch there may precede it.
    """
    if function is not None or not isinstance(after, str):
        raise SpecError('say where a patch goes: `@patch(after="update")`')
    taken = (replaces,) if isinstance(replaces, str) else tuple(replaces)
    if not isinstance(methods, tuple | list):
        raise SpecError("`methods` must be a tuple")
    return lambda function: Patch(
        Source.of(function), after, taken, str(paper), tuple(methods), bool(discards)
    )
