"""Puts the back ends' code for one optimizer together."""

from collections.abc import Collection, Iterator
from typing import Any, get_args

from optgen import limits
from optgen.backends import hooks, interface
from optgen.backends.c import c_header, c_source
from optgen.backends.checks import check_functions
from optgen.backends.code import python_literal, python_tuple
from optgen.backends.docstrings import class_docstring
from optgen.backends.glue import glue_function
from optgen.backends.inplace import InPlaceWriter
from optgen.backends.scalars import Scalars
from optgen.backends.shapes import shape_functions
from optgen.backends.stages import stage_function, stage_record
from optgen.backends.templates import render
from optgen.backends.triton import triton_source
from optgen.backends.waiting import holds_temporaries
from optgen.ir.algorithm import Algorithm
from optgen.ir.guards import condition
from optgen.ir.nodes import Kind
from optgen.ir.stages import schedule, uses_matrices
from optgen.kernel_text import string_constant
from optgen.language.program import REQUIRED
from optgen.runtime.core.keywords import ImplementationName

MAIN, KERNELS, TRACES = PARTS = "", "_kernels", "_traces"
"""An optimizer's code comes in these parts. In a package, the last two are folders."""


def optimizer_parts(
    algorithm: Algorithm, stem: str, class_name: str, only: Collection[str]
) -> dict[str, str]:
    """One optimizer's definitions, with no imports. `stem` names its functional form."""
    with limits.deep_recursion():
        return _Optimizer(algorithm, stem).parts(class_name, only)


class _Optimizer:
    def __init__(self, algorithm: Algorithm, stem: str) -> None:
        self.algorithm, self.stem, self.prefix = algorithm, stem, f"_{stem}"
        self.scalars_class = f"_{stem.title().replace('_', '')}Scalars"
        self.schedule, self.scalars = schedule(algorithm), Scalars(algorithm)
        self.definitions: dict[str, list[str]] = {part: [] for part in PARTS}

    def _define(self, part: str, name: str, source: str) -> str:
        self.definitions[part].append(source)
        return name

    def parts(self, class_name: str, only: Collection[str]) -> dict[str, str]:
        algorithm, program = self.algorithm, self.algorithm.program
        stages = self._stages()
        implementations = [getattr(self, name)() for name in BACK_ENDS if name in only]
        extras: dict[str, Any] = {"switches": self.schedule.switches}
        if program.conventions.sparse:
            extras["rows_suffice"] = condition(algorithm.rows_suffice)
        if algorithm.totals:
            extras["holds_temporaries"] = holds_temporaries(algorithm)
        if algorithm.has_matrices:
            extras["uses_matrices"] = uses_matrices(algorithm, self.schedule)
        scalars = self.scalars.source(self.scalars_class, extras)
        defaults = {
            hyper.name: ... if hyper.default is REQUIRED else hyper.default
            for hyper in program.hyperparameters
        }
        rule = {
            "name": repr(program.name),
            "defaults": python_literal(defaults),
            "states": python_tuple(self._states()),
            "scalars": self.scalars_class,
            **dict(self._hooks()),
            "implementations": python_tuple(implementations),
            "stages": stages,
            "formats": "LowMemoryFormats()",
            "placement": "placement_of",
            **_rule_traits(algorithm),
        }
        methods = {}
        for method in algorithm.methods:
            name = f"{self.prefix}_method_{method.method.name}"
            source = hooks.method_function(algorithm, method, name)
            methods[self._define(MAIN, name, source)] = method
        constructor = interface.constructor(algorithm)
        main = render(
            "full/optimizer.py.jinja",
            name=program.name,
            class_name=class_name,
            stem=self.stem,
            doc=class_docstring(algorithm, constructor.keywords),
            hyperparameters=list(defaults),
            constructor=constructor,
            methods=methods,
            inputs=interface.step_inputs(algorithm),
            functional=interface.functional(algorithm, rule.get("step") != "None"),
            definitions=[scalars, *self.definitions[MAIN]],
            rule_name=f"{self.prefix}_rule".upper(),
            rule=rule,
        )
        apart = {part: "\n\n".join(self.definitions[part]) for part in PARTS}
        return apart | {MAIN: main}

    def single(self) -> str:
        return self._in_place("single")

    def foreach(self) -> str:
        return self._in_place("foreach")

    def fused(self) -> str:
        return "Fused()"

    def native(self) -> str:
        name, c, triton = (
            f"{self.prefix}_{x}".upper() for x in ("native", "c", "triton")
        )
        for constant, source, header in (
            (c, c_source, c_header(self.schedule)),
            (triton, triton_source, "TRITON_HEADER"),
        ):
            text = source(self.algorithm, self.schedule)
            self._define(KERNELS, constant, string_constant(constant, text, header))
        runner = f"Native({c}, C_DRIVER, {triton})"
        if "matmul" in self.algorithm.ops:
            runner = f"NativeWithProducts({c}, C_DRIVER, {triton}, C_PRODUCT)"
        return self._define(KERNELS, name, f"{name} = {runner}")

    def _in_place(self, implementation: str) -> str:
        name = f"{self.prefix}_{implementation}"
        writer = InPlaceWriter(
            self.algorithm, self.scalars, implementation == "foreach"
        )
        self._define(MAIN, name, writer.function(name, self.scalars_class))
        runner = "StackedInPlace" if writer.stacked else "InPlace"
        return f"{runner}({implementation!r}, {name})"

    def _stages(self) -> str:
        algorithm, plan, records = self.algorithm, self.schedule, []
        for index, stage in enumerate(plan.stages):
            name = f"{self.prefix}_stage_{index}"
            self._define(KERNELS, name, stage_function(algorithm, plan, stage, name))
            records.append(stage_record(plan, stage, name))
        glue, name = f"{self.prefix}_glue", f"{self.prefix}_stages".upper()
        self._define(KERNELS, glue, glue_function(algorithm, plan, self.scalars, glue))
        runner = "StackedStages" if algorithm.needs_stack else "Stages"
        runner = "DealtStages" if algorithm.has_matrices else runner
        source = f"{name} = {runner}({python_tuple(records)}, {glue})"
        return self._define(KERNELS, name, source)

    def _states(self) -> Iterator[str]:
        for index, slot in enumerate(self.algorithm.slots):
            start = None
            if slot.init.op != "const":
                start = f"{self.prefix}_start_{index}"
                source = hooks.start_function(self.algorithm, slot, start)
                self._define(MAIN, start, source)
            yield hooks.state_record(self.algorithm, slot, start)

    def _hooks(self) -> Iterator[tuple[str, str]]:
        """The fields of the runtime's `Rule` that are functions, with their names."""
        for when, name, check in check_functions(self.algorithm, self.prefix):
            yield f"check_{when}", self._define(MAIN, name, check)
        for field, write, part in (
            ("layout", hooks.layout_function, MAIN),
            ("shared_inputs", hooks.shared_inputs_function, MAIN),
            ("trace", hooks.trace_function, TRACES),
            ("check_shapes", shape_functions, TRACES),
        ):
            name = f"{self.prefix}_{field}"
            if source := write(self.algorithm, name):
                yield field, self._define(part, name, source)


BACK_ENDS: tuple[str, ...] = get_args(ImplementationName)
"""Methods of `_Optimizer`. Each adds its definitions, and returns what runs them."""


def _rule_traits(algorithm: Algorithm) -> dict[str, str]:
    """The code for the other fields of the `Rule`, where they differ from the defaults."""
    conventions, ops = algorithm.program.conventions, algorithm.ops
    own_shapes = any(slot.variable.kind is Kind.SHAPED for slot in algorithm.slots)
    takes_complex = conventions.complex and not (own_shapes or algorithm.has_matrices)
    reads_sizes = algorithm.shaped or not ops.isdisjoint(["shape", "numel"])
    step = conventions.step or ("tensor" if "step" in ops else None)
    literals = {
        "nullable": interface.nullable(algorithm),
        "group_keys": interface.group_keys(algorithm),
        "optional": tuple(conventions.optional),
        "group_aliases": tuple(conventions.group_aliases),
        "group_constants": dict(conventions.group_constants),
        "eager_state": conventions.eager_state,
        "rank": algorithm.shaped and algorithm.least_rank,
        "spare_rank": algorithm.spare_rank,
        "tables": algorithm.tables,
        "rows": algorithm.rows,
        "draws": algorithm.program.draws,
        "skips_singly": any(map(algorithm.differs_within_a_batch, algorithm.skips)),
        "blockwise": not (algorithm.totals or algorithm.program.draws)
        and conventions.blockwise,
        "decomposes": algorithm.decomposes,
        "multiplies_matrices": algorithm.decomposes or "matmul" in ops,
    }
    totals = [
        "Skip()" if op == "skip" else f"Total({op!r}, {over!r})"
        for op, over in algorithm.totals
    ]
    tensors, scalars = (
        tuple(x.key for x in algorithm.program.inputs if x.is_scalar is is_scalar)
        for is_scalar in (False, True)
    )
    peer = [f"{k}={python_literal(x)}" for k, x in vars(conventions.peer).items() if x]
    codes = {
        "peer": peer and f"PeerLayout({', '.join(peer)})",
        "step": {"tensor": None, "int": "StepCount.INT", None: "None"}[step],
        "sparse": conventions.sparse and f"Sparse.{conventions.sparse.upper()}",
        "sparse_adapter": conventions.sparse and "with_touched_rows",
        "dealer": algorithm.has_matrices and "Dealer",
        "complex": None if takes_complex else "False",
        "reach": algorithm.reach != "element" and f"Reach.{algorithm.reach.upper()}",
        "shape_use": (
            "ShapeUse.SIZES" if reads_sizes else "ndim" in ops and "ShapeUse.NDIM"
        ),
        "totals": totals and python_tuple(totals),
        "skips": "Skip()" in totals and "with_skips",
        "inputs": tensors + scalars and f"StepInputs({tensors=}, {scalars=})",
    }
    return {field: python_literal(x) for field, x in literals.items() if x} | {
        field: str(code) for field, code in codes.items() if code
    }
