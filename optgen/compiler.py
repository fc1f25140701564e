"""The stages in order: read, lower, generate, link."""

from collections.abc import Collection, Sequence

from optgen import support
from optgen.backends.module import BACK_ENDS, optimizer_source
from optgen.backends.names import Names
from optgen.backends.plain.module import (
    PLAIN_IMPLEMENTATIONS,
    PLAIN_IMPORTS,
    plain_code,
)
from optgen.ir.algorithm import Algorithm, lower
from optgen.language.declarations import Definition
from optgen.language.program import Program
from optgen.language.reader import read_spec
from optgen.output.linking import class_placeholder, link, link_plain
from optgen.output.loaded import load_plain_class
from optgen.pickling import spec_class

IMPLEMENTATIONS = tuple(BACK_ENDS)


def analyse(spec: Definition | Program) -> Algorithm:
    return lower(read_spec(spec))


def module_source(
    specs: Sequence[Definition | Program],
    module: str,
    runtime: str | None,
    only: Collection[str] = IMPLEMENTATIONS,
) -> str:
    """An unformatted module. It imports `runtime`, or with None has the runtime inside."""
    classes = [spec.name for spec in specs]
    names = Names(taken=[*classes, *support.homes(), *support.outside_imports()])
    stems = [
        names.fresh(module if len(specs) == 1 else spec.name.lower()) for spec in specs
    ]
    code = "\n\n".join(
        optimizer_source(analyse(spec), stem, class_placeholder(index), only)
        for index, (spec, stem) in enumerate(zip(specs, stems, strict=True))
    )
    return link(code, classes, stems, runtime)


def build_class(spec: Definition | Program) -> type:
    program = read_spec(spec)
    source = module_source([program], program.name.lower(), "optgen.runtime")
    return spec_class(program, source)


def plain_source(
    specs: Sequence[Definition | Program], only: Collection[str] = PLAIN_IMPLEMENTATIONS
) -> str:
    """An unformatted module that needs no runtime."""
    classes, names = [spec.name for spec in specs], Names(reserved=())
    prefixes = [f"_{names.fresh(name.lower())}" for name in classes]
    code = plain_code(
        [analyse(spec) for spec in specs],
        [class_placeholder(index) for index in range(len(specs))],
        prefixes if len(specs) > 1 else [""],
        only,
    )
    return link_plain(code, classes, PLAIN_IMPORTS)


def build_plain_class(
    spec: Definition | Program, only: Collection[str] = PLAIN_IMPLEMENTATIONS
) -> type:
    return load_plain_class(plain_source([spec], only), spec.name)
