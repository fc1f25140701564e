"""`optgen generate`: what an output folder should hold for some spec files."""

import functools
import os
import shlex
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from optgen import support
from optgen.backends.templates import exported, render
from optgen.compiler import (
    IMPLEMENTATIONS,
    PLAIN_IMPLEMENTATIONS,
    module_source,
    plain_source,
)
from optgen.errors import OptgenError
from optgen.output.folder import Files, stamps_in
from optgen.output.stamps import fingerprint, stamped
from optgen.targets import CATALOGUE, PACKAGE_NAMES, SpecFile

_RUNTIME = "_runtime"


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

    def source(self, file: SpecFile) -> str:
        only = self.offered if self.only is None else self.only
        if self.plain:
            return plain_source(file.specs, only)
        runtime = None if self.single_file else f".{_RUNTIME}"
        return module_source(file.specs, file.module, runtime, only)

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
        return Path(os.path.relpath(path.resolve(), self.out.resolve())).as_posix()

    def command(self, target: str) -> str:
        words = [
            "optgen",
            "generate",
            target,
            "--out",
            ".",
        ]
        if self.plain or self.single_file:
            words.append("--plain" if self.plain else "--single-file")
        if self.only is not None and set(self.only) != set(self.offered):
            words += [
                "--only",
                ",".join(name for name in IMPLEMENTATIONS if name in self.only),
            ]
        return shlex.join(
            words + (["--header", self.relative(self.header)] if self.header else [])
        )


def _formatted(source: str) -> str:
    import black  # Only writing files needs it.

    return black.format_str(
        source, mode=black.Mode(target_versions={black.TargetVersion.PY311})
    )


@functools.cache
def _support_version() -> str:
    return fingerprint(
        repr([fingerprint(text) for text in support.runtime_files().values()])
    )


def _check_names(owners: dict[str, tuple[str, ...]]) -> None:
    seen: dict[str, str] = {}
    for file, classes in owners.items():
        for name in classes:
            if name in PACKAGE_NAMES:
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
    files: dict[str, str | None] = {}
    classes: dict[str, tuple[str, ...]] = {}
    version = "" if options.single_file or options.plain else _support_version()
    sources: dict[str, Path] = {}
    for file in spec_files:
        name = f"{file.module}.py"
        if sources.setdefault(name, file.path) != file.path:
            raise OptgenError(
                f"{sources[name]} and {file.path} would both become {name}; rename one"
            )
        if (options.out / name).resolve() == file.path.resolve():
            raise OptgenError(
                f"{options.out / name} would overwrite its own spec; choose another --out"
            )
        classes[name] = tuple(spec.name for spec in file.specs)
        target = (
            classes[name][0]
            if file.path.resolve().parent == CATALOGUE
            else options.relative(file.path)
        )
        origin = f"the spec {', '.join(classes[name])}"
        files[name] = stamped(
            _formatted(options.source(file)),
            origin,
            options.command(target),
            options.notice,
            classes[name],
            version,
        )

    present = stamps_in(options.out)
    kept = {
        name: stamp
        for name, stamp in present.items()
        if stamp.classes and name not in files
    }
    if version and (
        old := [
            name for name, stamp in kept.items() if stamp.support not in ("", version)
        ]
    ):
        raise OptgenError(
            f"{', '.join(old)} in {options.out} would be left on the support code of another "
            "version of optgen; name their specs in this call too, or delete them"
        )
    classes |= {name: stamp.classes for name, stamp in kept.items()}
    _check_names(classes)

    command = options.command("TARGET")
    has_runtime = bool(version) or any(stamp.support for stamp in kept.values())
    if version or not has_runtime:
        files |= dict.fromkeys(
            name for name in present if name.startswith(f"{_RUNTIME}/")
        )
    for name, text in support.runtime_files().items() if version else ():
        files[f"{_RUNTIME}/{name}"] = stamped(
            text, "its support code", command, options.notice
        )
    files["__init__.py"] = stamped(
        _package_init(classes, has_runtime),
        "the specs of this package",
        command,
        options.notice,
    )
    return files


def _package_init(classes: dict[str, tuple[str, ...]], has_runtime: bool) -> str:
    names = sorted(name for defined in classes.values() for name in defined)
    modules = {
        module: sorted(classes[f"{module}.py"])
        for module in exported(file.removesuffix(".py") for file in classes)
    }
    return _formatted(
        render(
            "package.py.jinja", modules=modules, classes=names, has_runtime=has_runtime
        )
    )
