"""Finds the specs that a command's TARGET stands for."""

import keyword
import re
import unicodedata
from dataclasses import dataclass
from pathlib import Path

import optgen.specs
from optgen.errors import OptgenError, suggestion
from optgen.language.declarations import Definition
from optgen.language.loading import load_file

CATALOGUE = Path(optgen.specs.__file__).resolve().parent
PACKAGE_NAMES = (
    "lr_scheduler",
    "swa_utils",
    "get",
    "sys",
    "runtime",
    "OPTIMIZERS",
    "hessian_diagonal",
)


@dataclass(frozen=True)
class SpecFile:
    path: Path
    specs: tuple[Definition, ...]

    @property
    def module(self) -> str:
        """The generated module's name: the file's, made fit to import."""
        stem = unicodedata.normalize("NFKC", self.path.stem).lower()
        name = re.sub(
            "_+", "_", "".join(c if f"a{c}".isidentifier() else "_" for c in stem)
        ).strip("_")
        name = name if name.isidentifier() else f"spec_{name}"
        return f"{name}_" if keyword.iskeyword(name) or name in PACKAGE_NAMES else name


def _in_folder(folder: Path) -> list[SpecFile]:
    paths = (
        p
        for p in sorted(folder.glob("*.py"))
        if p.is_file() and not p.name.startswith((".", "__"))
    )
    files = (SpecFile(path, tuple(load_file(path))) for path in paths)
    return [file for file in files if file.specs]


def catalogue() -> list[SpecFile]:
    return _in_folder(CATALOGUE)


def _resolve(target: str) -> list[SpecFile]:
    path = Path(target)
    if path.is_file():
        found = [SpecFile(path, tuple(load_file(path)))]
        if not found[0].specs:
            raise OptgenError(
                f"{target} defines no optimizer; mark a function with `@optimizer`"
            )
        return found
    if path.is_dir() and (found := _in_folder(path)):
        return found
    known = catalogue() if target.isidentifier() else []
    for file in known:
        if target.lower() in (file.module, *(spec.name.lower() for spec in file.specs)):
            return [file]
    if path.is_dir():
        raise OptgenError(f"no file in {target} defines an optimizer")
    near = suggestion(target, (spec.name for file in known for spec in file.specs))
    raise OptgenError(f"{target} is no file, folder or name in the catalogue{near}")


def resolve(targets: list[str]) -> list[SpecFile]:
    """The spec files of files, folders and catalogue names, each once."""
    return list(
        {
            file.path.resolve(): file for target in targets for file in _resolve(target)
        }.values()
    )
