"""`optgen generate`: what an output folder should hold for some spec files."""

import ast
import builtins
import functools
import os
import shlex
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from optgen import runtime_index
from optgen.backends.module import KERNELS, TRACES
from optgen.backends.templates import exported, render
from optgen.compiler import (
    IMPLEMENTATIONS,
    PLAIN_IMPLEMENTATIONS,
    module_source,
    package_sources,
    plain_source,
)
from optgen.errors import OptgenError
from optgen.output.folder import Files, is_current, read_text, stamps_in
from optgen.output.linking import RUNTIME
from optgen.output.stamps import fingerprint, stamped
from optgen.targets import CATALOGUE, PACKAGE_NAMES, SpecFile, catalogue

_PART_DOCS = {
    KERNELS: "Each optimizer's stages, in torch's operations, C and Triton.",
    TRACES: "Each optimizer's dry runs: on values, for `inspect`, and on shapes.",
}
_FOLDERS = (RUNTIME, *_PART_DOCS)
_ESTIMATOR = "extras.hessian"
"""It comes with the classes that take inputs."""
_CREATOR = "models.creating"
"""It comes where there is something to choose: a matrix method, or several modules."""


@dataclass(frozen=True)
class Options:
    out: Path
    single_file: bool = False
    only: Collection[str] | None = None
    header: Path | None = None
    plain: bool = False

    @property
    def offered(self) -> Collection[str]:
        return PLAIN_IMPLEMENTATIONS if self.plain else IMPLEMENTATIONS

    @property
    def chosen(self) -> Collection[str]:
        return self.offered if self.only is None else self.only

    def sources(self, file: SpecFile) -> dict[str, str]:
        """By their paths in the folder; first the module that users import."""
        main = f"{file.module}.py"
        if self.plain:
            return {main: plain_source(file.specs, self.chosen)}
        if self.single_file:
            return {main: module_source(file.specs, file.module, None, self.chosen)}
        return package_sources(file.specs, file.module, self.chosen)

    @functools.cached_property
    def notice(self) -> str:
        try:
            return self.header.read_text(encoding="utf-8-sig") if self.header else ""
        except (OSError, UnicodeError) as error:
            reason = getattr(error, "strerror", "it is not UTF-8")
            raise OptgenError(
                f"cannot read the header {self.header}: {reason}"
            ) from None

    def relative(self, path: Path) -> str:
        """From the package's folder; or whole, where it is on another drive."""
        try:
            return Path(os.path.relpath(path.resolve(), self.out.resolve())).as_posix()
        except ValueError:
            return path.resolve().as_posix()

    def command(self, target: str) -> str:
        words = ["optgen", "generate", target, "--out", "."]
        if self.plain or self.single_file:
            words.append("--plain" if self.plain else "--single-file")
        if set(self.chosen) != set(self.offered):
            names = (name for name in IMPLEMENTATIONS if name in self.chosen)
            words += ["--only", ",".join(names)]
        if self.header:
            words += ["--header", self.relative(self.header)]
        return shlex.join(words)


@functools.lru_cache(maxsize=64)
def _formatted(source: str) -> str:
    import black  # Only writing files needs it.

    return black.format_str(
        source, mode=black.Mode(target_versions={black.TargetVersion.PY311})
    )


@functools.cache
def _support_version() -> str:
    return fingerprint(
        repr([fingerprint(text) for text in runtime_index.runtime_modules().values()])
    )


def _check_names(owners: dict[str, tuple[str, ...]], all_plain: bool) -> None:
    read = runtime_index.global_names(_package_init({}, False, all_plain))
    needed = {*PACKAGE_NAMES, *(name for name in read if hasattr(builtins, name))}
    seen: dict[str, str] = {}
    for file, classes in owners.items():
        for name in classes:
            if name in needed or name.startswith("__"):
                raise OptgenError(
                    f"the package needs the name `{name}`; rename that spec of {file}"
                )
            if seen.get(name) == file:
                raise OptgenError(f"two specs of {file} are called {name}; rename one")
            if name in seen:
                raise OptgenError(
                    f"{seen[name]} and {file} both define {name}; rename one, or delete the old module"
                )
            seen[name] = file


def package_files(spec_files: list[SpecFile], options: Options) -> Files:
    """Every file that this call is answerable for. Other modules in the folder stay."""
    version = "" if options.single_file or options.plain else _support_version()
    _check_modules(spec_files, options.out)
    files: dict[str, str] = {}
    for file in spec_files:
        files |= _spec_file_output(file, options, version)
    present = stamps_in(options.out)
    kept = {
        name: stamp
        for name, stamp in present.items()
        if stamp.classes and name not in files and "/" not in name
    }
    outdated = [
        name for name, stamp in kept.items() if stamp.support not in ("", version)
    ]
    if version and outdated:
        raise OptgenError(
            f"{', '.join(outdated)} in {options.out} would be left on the support code of "
            "another version of optgen; name their specs in this call too, or delete them"
        )
    classes = {f"{f.module}.py": tuple(s.name for s in f.specs) for f in spec_files}
    classes |= {name: stamp.classes for name, stamp in kept.items()}
    others = (read_text(options.out / name) or "" for name in kept)
    all_plain = options.plain and all(map(_is_plain, others))
    _check_names(classes, all_plain)

    on_runtime = [name for name, stamp in kept.items() if stamp.support]
    # By their imports, as a user may have renamed them.
    imported = (
        x
        for name in on_runtime
        for x in _imports_of(name, read_text(options.out / name))
    )
    staying = {*on_runtime, *(f"{module.replace('.', '/')}.py" for module in imported)}
    staying = {name for name in staying & set(present) if present[name].classes}
    if version:
        old_sources = {name: read_text(options.out / name) or "" for name in staying}
        files |= _support_files(files | old_sources, options)
    elif on_runtime:
        staying |= {name for name, stamp in present.items() if not stamp.classes}
    extras = [
        x for x in (_ESTIMATOR, _CREATOR) if _runtime_file(x) in (*files, *staying)
    ]
    init = _package_init(classes, bool(version or on_runtime), all_plain, extras)
    files["__init__.py"] = _stamped_common(init, "the specs of this package", options)
    ours = (name for name in present if name.partition("/")[0] in _FOLDERS)
    return dict.fromkeys(name for name in ours if name not in staying) | files


def _check_modules(spec_files: list[SpecFile], out: Path) -> None:
    sources: dict[str, Path] = {}
    for file in spec_files:
        name = f"{file.module}.py"
        if sources.setdefault(name, file.path) != file.path:
            raise OptgenError(
                f"{sources[name]} and {file.path} would both become {name}; rename one"
            )
        if (out / name).resolve() == file.path.resolve():
            raise OptgenError(
                f"{out / name} would overwrite its own spec; choose another --out"
            )


def _spec_file_output(file: SpecFile, options: Options, version: str) -> dict[str, str]:
    classes = tuple(spec.name for spec in file.specs)
    in_catalogue = file.path.resolve().parent == CATALOGUE
    command = options.command(
        classes[0] if in_catalogue else options.relative(file.path)
    )
    origin = f"the spec {', '.join(classes)}"

    def with_stamp(text: str) -> str:
        return stamped(text, origin, command, options.notice, classes, version)

    def output(name: str, text: str) -> str:
        # black is the slowest part, and a stamp does not depend on the layout.
        old = read_text(options.out / name)
        if old is not None and is_current(old, with_stamp(text)):
            return old
        return with_stamp(_formatted(text))

    return {name: output(name, text) for name, text in options.sources(file).items()}


def _stamped_common(text: str, origin: str, options: Options) -> str:
    return stamped(text, origin, options.command("TARGET"), options.notice)


def _imports_of(name: str, text: str | None) -> list[str]:
    """The dotted names of the package's modules that the file `name` imports."""
    module = name.removesuffix(".py").replace("/", ".")
    try:
        return list(runtime_index.relative_imports(module, ast.parse(text or "")))
    except (
        SyntaxError
    ):  # A user's edit has broken it, so it may need anything of its own.
        return [f"{part}.{module}" for part in _PART_DOCS]


def _is_the_catalogue(sources: dict[str, str]) -> bool:
    # With fewer files than that, there is no need to load the catalogue's specs.
    may_be = len(sources) >= len(list(CATALOGUE.glob("*.py")))
    return may_be and all(f"{file.module}.py" in sources for file in catalogue())


def _runtime_file(module: str) -> str:
    return f"{RUNTIME}/{module.replace('.', '/')}.py"


def _support_files(sources: dict[str, str], options: Options) -> dict[str, str]:
    """The part of the runtime that these files import, and the folders' `__init__`s."""
    imported = {"combined"}
    # Classes from `build()` run on the catalogue's copy, whatever their specs use.
    if options.only is None and _is_the_catalogue(sources):
        imported.update(runtime_index.runtime_modules())
    for name, text in sources.items():
        imported.update(x.removeprefix(f"{RUNTIME}.") for x in _imports_of(name, text))
    if "extras.inputs" in imported:
        imported.add(_ESTIMATOR)
    if "tensor_ops.products" in imported or sum("/" not in x for x in sources) > 1:
        imported.add(_CREATOR)
    texts = {
        _runtime_file(name): runtime_index.runtime_modules()[name]
        for name in runtime_index.needed_modules(imported)
    }
    texts |= {
        f"{part}/__init__.py": f'"""{doc}"""\n' for part, doc in _PART_DOCS.items()
    }
    return {
        name: _stamped_common(text, "its support code", options)
        for name, text in texts.items()
    }


def _is_plain(text: str) -> bool:
    """By the command in a generated module's first comments."""
    return " --out . --plain" in text.partition('\n"""')[0]


def _package_init(
    classes: dict[str, tuple[str, ...]],
    has_runtime: bool,
    all_plain: bool,
    extras: Collection[str] = (),
) -> str:
    names = sorted(name for defined in classes.values() for name in defined)
    modules = {
        module: sorted(classes[f"{module}.py"])
        for module in exported(file.removesuffix(".py") for file in classes)
    }
    template = "plain/package.py.jinja" if all_plain else "package.py.jinja"
    code = render(
        template,
        modules=modules,
        classes=names,
        has_runtime=has_runtime,
        estimates=_ESTIMATOR in extras,
        # A user's own class or module keeps such a name.
        creates=_CREATOR in extras
        and {"create", "param_groups"}.isdisjoint([*names, *modules]),
    )
    return _formatted(code)
