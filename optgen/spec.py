"""`@optimizer` and `@patch`: how a function becomes a spec."""

import dataclasses
import dis
import inspect
import sys
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import FrameType
from typing import TYPE_CHECKING, Any, overload

from optgen.errors import OptgenError, SpecError, suggestion, without_our_frames
from optgen.language.declarations import Conventions, Definition, Patch
from optgen.language.program import Program
from optgen.language.source import Source

if TYPE_CHECKING:
    from optgen.checking.running import Verification
    from optgen.explaining.explanation import Explanation


class _Equations:
    """A notebook shows them typeset, or else the mistake that they have."""

    @without_our_frames
    def explain(
        self: Any,
        /,
        settings: Mapping[str, Any] | None = None,
        *,
        defaults: bool = False,
        **values: Any,
    ) -> "Explanation":
        """What `optgen explain` prints. Its `latex` is the algorithm for a paper.

        Args:
            settings: Hyperparameters to fix, as `values` do. What they rule out is left out.
            defaults: Fixes each other switch at its default.
        """
        from optgen.explaining.explanation import explain

        return explain(self, settings, values, defaults)

    def _repr_latex_(self: Any) -> str | None:
        from optgen.explaining.display import equations

        return equations(self)

    def _repr_pretty_(self: Any, printer: Any, cycle: bool) -> None:
        from optgen.explaining.display import mistake

        printer.text("\n".join(filter(None, [repr(self), mistake(self)])))

    def __repr__(self: Any) -> str:
        return f"<{'patch' if isinstance(self, Patch) else 'spec'} {self.name}>"


class Spec(_Equations, Definition):
    """An optimizer's equations, ready to be patched, built or generated."""

    _built: tuple[Program, type] | None = None

    @without_our_frames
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
        caller = sys._getframe(2)  # Past the decorator.
        chosen = name if name is not None else _assigned_variable(caller)
        return Spec(
            _stand_in(self, patches) if chosen is None else chosen,
            self.source,
            self.conventions,
            self.patches + patches,
            _home(caller),
            named=chosen is not None,
        )

    @without_our_frames
    def build(self) -> type:
        """The optimizer class, compiled in this process with no files.

        It is compiled again if a helper or a constant has been redefined since.
        """
        from optgen.compiler import analyse, build_class  # A spec file needs no Jinja.

        if self._built is None or not self._built[0].is_current():
            algorithm = analyse(self)
            for warning in algorithm.warnings:
                warnings.warn(warning, stacklevel=3)
            self._built = algorithm.program, build_class(algorithm.program)
        return self._built[1]

    @without_our_frames
    def verify(
        self,
        *,
        only: str | Iterable[str] | None = None,
        shapes: Iterable[Sequence[int] | str] = (),
        settings: Mapping[str, Any] | Sequence[Mapping[str, Any]] = (),
        steps: int | None = None,
        against: Callable[..., Any] | str | None = None,
        strict: bool = False,
        plain: bool = False,
        samples: int = 3,
        seed: int = 0,
        compile_all: bool = False,
    ) -> "Verification":
        """What `optgen verify` prints, and whether the spec has `passed`.

        Args:
            only: The implementations to check, such as "single,foreach".
            shapes: Parameters' shapes, in place of the usual ones.
            settings: Hyperparameters to keep at these values; or a list of such dicts.
            steps: The number of steps in each case.
            against: A class, or its dotted name, to hold to the equations instead.
            strict: A warning, an equation never reached or an inconclusive row fails too.
            plain: Checks the code that `generate --plain` writes.
            samples: How many further combinations of switches to try.
            seed: Picks those combinations, and the data.
            compile_all: Has Inductor compile fused in every dtype, not only in float32.
        """
        from optgen.checking.running import Options, verification

        options = Options(
            only, shapes, settings, steps, against, strict, plain, samples, seed, compile_all
        )  # fmt: skip
        return verification([self], options)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError(
            f"{self.name} is a spec; `{self.name}.build()` gives its optimizer class"
        )


class PatchSpec(_Equations, Patch):
    """A patch's equations, ready to be put into specs."""

    @without_our_frames
    def verify(self, base: Spec | None = None, **options: Any) -> "Verification":
        """Verifies `base` with this patch. See `Spec.verify` for the options."""
        if not isinstance(base, Spec):
            raise OptgenError(
                f"a patch runs only inside a spec; write `{self.name}.verify(base)`"
            )
        return base.patched(self, name=_stand_in(base, [self])).verify(**options)


def _stand_in(base: Spec, patches: Iterable[Patch]) -> str:
    return "".join(p.name.title().replace("_", "") for p in patches) + base.name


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
@without_our_frames
def optimizer(function: Any = None, /, **conventions: Any) -> Any:
    """Marks a function as a spec. See `Conventions` for the keywords."""
    known = [field.name for field in dataclasses.fields(Conventions)]
    for key in conventions:
        if key not in known:
            raise SpecError(f"`@optimizer` has no `{key}`{suggestion(key, known)}")
    habits = Conventions(**conventions)

    @without_our_frames
    def define(function: Any) -> Spec:
        source = Source.of(function)
        return Spec(
            function.__name__, source, habits, home=_home(inspect.currentframe())
        )

    return define if function is None else define(function)


@without_our_frames
def patch(
    function: Any = None,
    /,
    *,
    after: str | None = None,
    replaces: str | tuple[str, ...] = (),
    paper: str = "",
    methods: tuple[Callable[..., Any], ...] = (),
    discards: bool = False,
) -> Callable[[Callable[..., Any]], PatchSpec]:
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

    @without_our_frames
    def define(function: Any) -> PatchSpec:
        source = Source.of(function)
        return PatchSpec(
            source, after, taken, str(paper), tuple(methods), bool(discards)
        )

    return define
