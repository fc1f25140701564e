"""The stages in order: read, lower, generate, link."""

from collections.abc import Collection, Sequence

from optgen import runtime_index
from optgen.backends.module import BACK_ENDS, PARTS, optimizer_parts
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
from optgen.output.linking import (
    class_placeholder,
    link_module,
    link_package,
    link_plain,
)
from optgen.output.loaded import load_plain_class
from optgen.pickling import spec_class

IMPLEMENTATIONS = BACK_ENDS


def analyse(spec: Definition | Program) -> Algorithm:
    return lower(read_spec(spec))


def _parts(
    specs: Sequence[Definition | Program], module: str, only: Collection[str]
) -> tuple[dict[str, str], list[str], list[str]]:
    """The code of each part, and the names of the classes and their functional forms."""
    classes = [spec.name for spec in specs]
    taken = [*classes, *runtime_index.homes(), *runtime_index.outside_imports()]
    names = Names(taken=taken)
    stems = [
        names.fresh(module if len(specs) == 1 else spec.name.lower()) for spec in specs
    ]
    each = [
        optimizer_parts(analyse(spec), stem, class_placeholder(index), only)
        for index, (spec, stem) in enumerate(zip(specs, stems, strict=True))
    ]
    parts = {part: "\n\n".join(codes[part] for codes in each) for part in PARTS}
    return parts, classes, stems


def module_source(
    specs: Sequence[Definition | Program],
    module: str,
    runtime: str | None = runtime_index.LOADED_RUNTIME,
    only: Collection[str] = IMPLEMENTATIONS,
) -> str:
    """An unformatted module. It imports `runtime`, or with None has the runtime inside."""
    return link_module(*_parts(specs, module, only), runtime)


def package_sources(
    specs: Sequence[Definition | Program], module: str, only: Collection[str]
) -> dict[str, str]:
    """Unformatted modules, by their paths in a package that also holds the runtime."""
    return link_package(*_parts(specs, module, only), module)


def build_class(spec: Definition | Program) -> type:
    program = read_spec(spec)
    source = module_source([program], program.name.lower())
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
