"""Makes modules of optimizers' definitions: with imports, or with the runtime inside."""

import builtins
import io
import sys
import tokenize
from collections.abc import Collection, Mapping

from optgen import runtime_index
from optgen.backends.templates import docstring, exported

RUNTIME = "_runtime"
"""The runtime's folder in a package."""


def class_placeholder(index: int) -> str:
    """A class has this name until its own is known to be free."""
    return f"_optgen_class_{index}_"


def link_module(
    parts: Mapping[str, str],
    classes: list[str],
    functions: list[str],
    runtime: str | None,
) -> str:
    """All the parts in one module, the main one last. `runtime` is the package to
    import the runtime from; None puts it inside."""
    code = "\n\n".join(reversed(list(parts.values())))
    used = runtime_index.global_names(code)
    if runtime is None:
        definitions = runtime_index.needed_definitions(used)
        code = "\n\n\n".join([*(definition.text for definition in definitions), code])
        used = used.union(*(definition.uses for definition in definitions))
    code = f"{_exports(classes, functions)}\n\n{code}"
    return _module(code, classes, used, _sources(used, runtime))


def link_package(
    parts: Mapping[str, str], classes: list[str], functions: list[str], module: str
) -> dict[str, str]:
    """By their paths in a package: the main part as `module`, and each of the others as
    a module of that name in its own folder."""
    files, apart = {}, dict[str, str]()
    for folder, code in parts.items():
        if folder:
            used = runtime_index.global_names(code)
            summary = f"The {folder.strip('_')} of {', '.join(classes)}."
            imports = _imports(_sources(used, f"..{RUNTIME}"), ())
            files[f"{folder}/{module}.py"] = "\n\n".join(
                [docstring(summary), imports, code]
            )
            apart |= dict.fromkeys(
                runtime_index.defined_names(code), f".{folder}.{module}"
            )
    used = runtime_index.global_names(parts[""])
    sources = _sources(used, f".{RUNTIME}")
    sources |= {name: home for name, home in apart.items() if name in used}
    code = f"{_exports(classes, functions)}\n\n{parts['']}"
    return {f"{module}.py": _module(code, classes, used, sources)} | files


def _exports(classes: list[str], functions: list[str]) -> str:
    return f"__all__ = {exported(classes + functions)!r}"


def _sources(used: frozenset[str], runtime: str | None) -> dict[str, str]:
    """The module to import each of these names from."""
    outside = runtime_index.outside_imports().items()
    sources = {name: x for name, x in outside if name.partition(".")[0] in used}
    inside = runtime_index.homes().items() if runtime else ()
    return sources | {name: f"{runtime}.{x}" for name, x in inside if name in used}


def link_plain(code: str, classes: list[str], imports: Mapping[str, str]) -> str:
    """A module that needs no runtime. It gets those of `imports` that it uses."""
    used = runtime_index.global_names(code)
    sources = {name: module for name, module in imports.items() if name in used}
    return _module(code, classes, used, sources)


def _module(
    code: str, classes: list[str], used: frozenset[str], sources: dict[str, str]
) -> str:
    clashing = used.intersection(classes)
    sources = {
        name: "builtins" for name in clashing if hasattr(builtins, name)
    } | sources
    summary = docstring(
        f"{', '.join(classes)}, generated from {'its' if len(classes) == 1 else 'their'} equations."
    )
    return "\n\n".join(
        [summary, _imports(sources, clashing), _renamed(code, clashing, classes)]
    )


def _spare(name: str) -> str:
    return f"_{name.strip('_')}_"  # A class would mangle two leading underscores.


def _renamed(code: str, clashing: Collection[str], classes: list[str]) -> str:
    """Moves the names that a class needs out of its way, and gives each class its own."""
    names = {name: _spare(name) for name in clashing}
    if (
        "super" in names
    ):  # Python tells a method its class only if it names one of these.
        names["super"] = f"(__class__ and {_spare('super')})"
    names |= {class_placeholder(index): name for index, name in enumerate(classes)}
    lines = code.split("\n")
    tokens = list(tokenize.generate_tokens(io.StringIO(code).readline))
    for before, token in reversed(list(zip(tokens, tokens[1:], strict=False))):
        if (
            token.type == tokenize.NAME
            and token.string in names
            and before.string != "."
        ):
            (row, start), (_, end) = token.start, token.end
            lines[row - 1] = (
                lines[row - 1][:start] + names[token.string] + lines[row - 1][end:]
            )
    return "\n".join(lines)


def _imports(sources: dict[str, str], clashing: Collection[str]) -> str:
    """Import statements, sorted as isort does it."""
    sections: list[dict[str, list[str]]] = [{}, {}, {}]
    for name in sorted(
        sources, key=lambda n: (not n.isupper(), not n[0].isupper(), n.lower())
    ):
        module = sources[name]
        top = (module or name).partition(".")[0]
        section = sections[
            0 if top in sys.stdlib_module_names else 1 if top == "torch" else 2
        ]
        section.setdefault(module, []).append(
            f"{name} as {_spare(name)}" if name in clashing else name
        )
    blocks = (
        [f"import {name}" for name in section.pop("", [])]
        + [
            f"from {module} import {', '.join(names)}"
            for module, names in sorted(section.items())
        ]
        for section in sections
    )
    return "\n\n".join("\n".join(block) for block in blocks if block)
