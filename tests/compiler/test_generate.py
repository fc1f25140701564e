"""`optgen generate`: its flags, and what it promises about the folder."""

import ast
import codecs
import itertools
import os
import shlex

import black
import pytest
import torch

from optgen import __version__, package, runtime_index
from optgen.compiler import module_source
from optgen.targets import resolve
from tests.compiler.helpers import (
    PLAIN,
    PLAIN_FIRST_STEP,
    first_step,
    imported,
    load,
    optgen,
    spec_file,
)


def contents(folder):
    return {
        p.relative_to(folder).as_posix(): p.read_bytes()
        for p in folder.rglob("*")
        if p.is_file()
    }


@pytest.fixture
def plain(tmp_path):
    return spec_file(tmp_path, PLAIN, "plain.py")


def test_check_names_what_is_stale_and_writes_nothing(plain, out, capsys):
    assert optgen("generate", plain, "--out", out, "--check") == 1
    assert not out.exists()
    assert optgen("generate", plain, "--out", out) == 0
    assert optgen("generate", plain, "--out", out, "--check") == 0
    before = contents(out)
    plain.write_text(PLAIN.replace("0.75", "0.5"))
    capsys.readouterr()
    assert optgen("generate", plain, "--out", out, "--check") == 1
    assert capsys.readouterr().out == f"stale: {out / 'plain.py'}\n"
    assert contents(out) == before


def test_a_module_that_is_up_to_date_is_not_formatted_again(plain, out, monkeypatch):
    optgen("generate", plain, "--out", out)
    before, formatted, real = contents(out), [], package._formatted
    monkeypatch.setattr(package, "_formatted", lambda x: formatted.append(x) or real(x))
    assert optgen("generate", plain, "--out", out) == 0
    assert contents(out) == before
    assert not any("class Plain" in text for text in formatted)


def test_an_edit_needs_force_but_another_layout_is_no_edit(plain, out, capsys):
    optgen("generate", plain, "--out", out)
    module = out / "plain.py"
    mode = black.Mode(line_length=120, magic_trailing_comma=False)
    layout = black.format_str(module.read_text(), mode=mode).replace('"lr"', "'lr'")
    module.write_bytes(layout.replace("\n", "\r\n").encode())
    assert optgen("generate", plain, "--out", out, "--check") == 0
    module.write_text(layout.replace("0.75", "0.5"))
    (out / "__init__.py").write_text("mine = 1\n")
    before = contents(out)
    assert optgen("generate", plain, "--out", out) == 1
    error = capsys.readouterr().err
    assert "plain.py: its code was edited" in error
    assert "__init__.py: optgen did not write it" in error
    assert contents(out) == before
    assert optgen("generate", plain, "--out", out, "--force") == 0
    assert first_step(imported(out).Plain) == pytest.approx(PLAIN_FIRST_STEP)


def test_a_new_comment_in_the_support_code_reaches_the_package(plain, out, monkeypatch):
    optgen("generate", plain, "--out", out)
    files = runtime_index.runtime_modules()
    monkeypatch.setitem(files, "core.rule", files["core.rule"] + "# A new remark.\n")
    assert optgen("generate", plain, "--out", out) == 0
    assert "# A new remark." in (out / "_runtime" / "core" / "rule.py").read_text()


def test_even_force_does_not_overwrite_the_spec_itself(plain, capsys):
    assert optgen("generate", plain, "--out", plain.parent, "--force") == 1
    assert "its own spec" in capsys.readouterr().err
    assert plain.read_text() == PLAIN


def test_a_later_call_adds_to_the_package(plain, out, tmp_path, capsys):
    optgen("generate", plain, "--out", out)
    (out / "notes.py").write_text("mine = 1\n")
    assert optgen("generate", "sGd", "--out", out) == 0
    assert {"Plain", "SGD"} == set(imported(out).OPTIMIZERS)
    assert (out / "notes.py").read_text() == "mine = 1\n"
    assert optgen("generate", spec_file(tmp_path, PLAIN, "twin.py"), "--out", out) == 1
    assert "both define Plain" in capsys.readouterr().err


def test_old_modules_are_never_left_on_other_support_code(
    plain, out, capsys, monkeypatch
):
    optgen("generate", plain, "--out", out)
    before = contents(out)
    monkeypatch.setattr("optgen.package._support_version", lambda: "newer")
    assert optgen("generate", "sgd", "--out", out) == 1
    assert "plain.py" in capsys.readouterr().err
    assert contents(out) == before
    assert optgen("generate", "sgd", plain, "--out", out) == 0


def test_a_failed_run_leaves_the_folder_as_it_was(plain, out, tmp_path, monkeypatch):
    optgen("generate", plain, "--out", out)
    before = contents(out)
    plain.write_text(PLAIN.replace("0.75", "0.5"))
    broken = spec_file(tmp_path, PLAIN.replace("**", "^"))
    assert optgen("generate", plain, broken, "--out", out) == 1
    assert optgen("generate", plain, "--out", out, "--header", tmp_path / "none") == 1
    assert optgen("generate", plain, "--out", broken) == 1
    replace, calls = os.replace, itertools.count()

    def failing(source, target):
        if next(calls) == 3:
            raise OSError(28, "No space left on device")
        replace(source, target)

    monkeypatch.setattr(os, "replace", failing)
    assert optgen("generate", plain, "sgd", "--out", out) == 1
    assert contents(out) == before


def test_each_file_has_the_header_and_the_command_that_makes_it_again(
    plain, out, tmp_path, monkeypatch
):
    header = spec_file(
        tmp_path, 'coding: none\n© Someone """\n\nimport os', "my notice.txt"
    )
    optgen(
        "generate", plain, "--out", out, "--header", header, "--only", "single,foreach"
    )
    for text in contents(out).values():
        head = text.decode().partition("# optgen-stamp")[0]
        assert '# © Someone """\n#\n# import os\n' in head
        assert f"optgen {__version__}" in head and "MIT" in head
    built = imported(out).Plain
    assert [each.name for each in built.rule.implementations] == ["single", "foreach"]
    with pytest.raises(ValueError, match="native"):
        built([torch.zeros(1)], implementation="native")
    command = (
        (out / "plain.py").read_text().partition("folder: optgen")[2].partition("\n")[0]
    )
    monkeypatch.chdir(out)
    assert optgen(*shlex.split(command), "--check") == 0
    header.write_text("Someone else")
    assert optgen(*shlex.split(command), "--check") == 1


@pytest.mark.parametrize(
    "file, module",
    [("My optimizer-v2 (copy).py", "my_optimizer_v2_copy"), ("lambda.py", "lambda_"),
     ("2nd.py", "spec_2nd"), ("torch.py", "torch"), ("_runtime.py", "runtime_"), ("größe.py", "größe")],
)  # fmt: skip
def test_any_file_name_gives_an_importable_module(file, module, out, tmp_path):
    assert optgen("generate", spec_file(tmp_path, PLAIN, file), "--out", out) == 0
    assert imported(out).Plain.__module__ == f"{out.name}.{module}"
    assert first_step(imported(out).Plain) == pytest.approx(PLAIN_FIRST_STEP)


def test_a_class_may_have_any_name(out, tmp_path):
    names = "Rule Tensor torch Optimizer float LBFGS lr".split()
    head, _, function = PLAIN.partition("@")
    text = head + "".join(f"@{function}".replace("Plain", name) for name in names)
    assert (
        optgen("generate", spec_file(tmp_path, text), "--out", out, "--only", "single")
        == 0
    )
    for name in names:
        cls = getattr(imported(out), name)
        assert cls.__name__ == name
        assert first_step(cls) == pytest.approx(PLAIN_FIRST_STEP)


def test_a_class_cannot_take_a_name_that_the_package_needs(out, tmp_path, capsys):
    assert (
        optgen(
            "generate", spec_file(tmp_path, PLAIN.replace("Plain", "get")), "--out", out
        )
        == 1
    )
    assert "needs the name `get`" in capsys.readouterr().err


def test_a_file_yields_what_it_defines_not_what_it_imports(plain, tmp_path):
    text = "from plain import Plain\nfrom optgen.specs import SGD, cautious\nCareful = Plain.patched(cautious)"
    (file,) = resolve([str(spec_file(tmp_path, text))])
    assert [spec.name for spec in file.specs] == ["Careful"]


SAVED = {
    "BOM": codecs.BOM_UTF8 + PLAIN.encode(),
    "CRLF": PLAIN.replace("\n", "\r\n").encode(),
    "CR": PLAIN.replace("\n", "\r").encode(),
    "UTF-16": PLAIN.replace("\n", "\r\n").encode("utf-16"),
    "Latin-1": ("# coding: latin-1\n# é\n" + PLAIN).encode("latin-1"),
    "tabs": PLAIN.replace("    ", "\t").rstrip().encode(),
    "form feed": PLAIN.replace("\n\n\n", "\n\f\n# \u2028\n").encode(),
    "annotations": PLAIN.replace("p, g", "p: 'Tensor', g").replace("lr=", "lr: float = ").replace("8):", "8) -> None:").replace("update =", "update: float =").encode(),
    "sp": PLAIN.replace("from sympy import sqrt", "import sympy as sp").replace("sqrt(", "sp.sqrt(").encode(),
    "star": PLAIN.replace("import sqrt", "import *").encode(),
    "qualified": PLAIN.replace("from optgen import State, optimizer", "import optgen").replace("@", "@optgen.").replace("State(", "optgen.State(").encode(),
}  # fmt: skip


@pytest.mark.parametrize("form", SAVED)
def test_a_spec_as_people_save_it_gives_the_same_code(form, plain):
    def source():
        return module_source(resolve([str(plain)])[0].specs, "plain", "._runtime")

    clean = source()
    plain.write_bytes(SAVED[form])
    assert source() == clean


def large_spec(equations, switches):
    lines = [
        "@optimizer",
        f"def Large(p, g, t, m=State('m'), *, lr=0.1, {', '.join(f's{i}=False' for i in range(switches))}):",
        "    x0 = g",
    ]
    for i in range(1, equations):
        lines += [f"    x{i} = lr * x{i - 1} + tanh(x{i // 2})"]
        lines += [f"    if s{i % switches}:\n        x{i} = x{i} / (1 + Abs(m))"] * (
            i % 5 == 0
        )
    return "\n".join([*lines, f"    m = x{equations - 1}", "    p = p - m"])


def test_output_grows_with_the_spec_and_not_with_its_combinations(tmp_path):
    def size(*shape):
        source = module_source(
            [load(tmp_path, large_spec(*shape))], "large", "._runtime"
        )
        return sum(1 for _ in ast.walk(ast.parse(source)))

    full = size(200, 12)
    assert full < 1.2 * size(200, 2)
    assert full < 4 * size(50, 12)
