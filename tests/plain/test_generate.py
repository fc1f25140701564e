"""`optgen generate --plain`: the folder, and the text that a reviewer would read."""

import ast
import re
import sys
import textwrap

import pytest

from optgen.backends.plain.module import PLAIN_IMPORTS
from optgen.compiler import plain_source
from optgen.language.printing import equation_text
from optgen.language.program import Equation, walk
from tests.compiler.helpers import (
    IMPORTS,
    PLAIN,
    PLAIN_FIRST_STEP,
    first_step,
    imported,
    optgen,
    spec_file,
)
from tests.compiler.test_vendoring import python, unseen  # noqa: F401
from tests.plain.own_specs import OLD_VALUES, OWN_SPECS, SWAPPING
from tests.support import ROOT, SPECS, algorithm

BUDGETS = {
    "single,foreach,fused": {"adamw": 300, "lamb": 400},
    "single": {"adamw": 150, "lion": 110, "soap": 400},
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    made = {only: tmp_path_factory.mktemp("plain") for only in BUDGETS}
    for only, folder in made.items():
        words = [*BUDGETS[only], "--plain", "--only", only, "--out", folder]
        assert optgen("generate", *words) == 0
    return made


def texts(folders):
    for only, budgets in BUDGETS.items():
        for name, budget in budgets.items():
            yield name, (folders[only] / f"{name}.py").read_text(), budget


def test_the_files_keep_to_their_line_budgets(folders):
    lengths = [
        (name, text.count("\n"), budget) for name, text, budget in texts(folders)
    ]
    assert [row for row in lengths if row[1] > row[2]] == []


def test_the_class_comes_first_and_explains_each_argument(folders):
    for name, text, _ in texts(folders):
        _, *body = ast.parse(text).body
        first = next(n for n in body if not isinstance(n, ast.Import | ast.ImportFrom))
        assert first.name.lower() == name
        explained = re.findall(r"^    ([\w, ]+): \S", ast.get_docstring(first), re.M)
        signature = first.body[1].args
        arguments = [arg.arg for arg in signature.args[1:] + signature.kwonlyargs]
        assert sorted(", ".join(explained).split(", ")) == sorted(arguments)


def test_the_files_need_only_public_torch_and_the_standard_library(folders):
    packages = {
        (module or name).split(".")[0] for name, module in PLAIN_IMPORTS.items()
    }
    assert packages - sys.stdlib_module_names == {"torch"}
    for _, text, _ in texts(folders):
        assert set(re.findall(r"\.(_[a-z]\w*)", text)) <= {
            "_init_state",
            *re.findall(r"torch\.(_foreach_\w+)", text),
        }


def test_a_file_holds_only_what_its_spec_needs(folders):
    lion = (folders["single"] / "lion.py").read_text()
    assert re.findall(r"^def (\w+)", lion, re.M) == ["_single", "_load", "_store"]
    assert not re.search(r'_foreach|compile\b|device_mesh|state\["step"\]', lion)


def test_a_choice_by_a_number_is_pythons_own():
    source = plain_source([SPECS["ASGD"]], ["single", "foreach"])
    assert source.count("if mu == 1:") == 2 and "torch.where" not in source


def test_a_comment_uses_the_names_that_its_code_has():
    source = plain_source([SPECS["SOAP"]], ["single"])
    assert "# Q_L = qr(take(product, order))[0]\n" in source
    assert not re.search(r"order_\d|vectors_2|orthogonal", source)


@pytest.mark.parametrize(
    "form", [[], pytest.param(["--single-file"], marks=pytest.mark.wide)]
)
def test_the_init_only_exports_the_classes_unless_one_is_full(form, tmp_path):
    def statements():
        _, *body = ast.parse((tmp_path / "__init__.py").read_text()).body
        return list(map(ast.unparse, body))

    for name in ("lion", "sgd"):
        assert optgen("generate", name, "--plain", "--out", tmp_path) == 0
    imports = ["from .lion import Lion", "from .sgd import SGD"]
    assert statements() == [*imports, "__all__ = ['SGD', 'Lion']"]
    words = ["--only", "single", "--out", tmp_path]
    assert optgen("generate", "sgd", *form, *words) == 0
    full = statements()
    assert optgen("generate", "lion", "--plain", *words) == 0
    assert statements() == full and len(full) > 3


@pytest.mark.parametrize(
    "form", [["--plain"], [], pytest.param(["--single-file"], marks=pytest.mark.wide)]
)
def test_a_class_may_be_called_super(form, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    names, out = ["super", "_load"], tmp_path / f"named_{len(''.join(form))}"
    text = "".join(PLAIN.replace("Plain", name) for name in names)
    words = [spec_file(tmp_path, text), *form, "--only", "single", "--out", out]
    assert optgen("generate", *words) == 0
    for name in names:
        cls = getattr(imported(out), name)
        assert first_step(cls) == pytest.approx(PLAIN_FIRST_STEP)


@pytest.mark.parametrize("name", ["dict", "__class__"])
def test_a_name_that_would_break_the_package_is_refused(name, tmp_path, capsys):
    spec = spec_file(tmp_path, PLAIN.replace("Plain", name))
    assert optgen("generate", spec, "--only", "single", "--out", tmp_path / "out") == 1
    assert f"needs the name `{name}`" in capsys.readouterr().err


def test_each_equation_stands_in_each_implementation():
    equations = [
        s for s in walk(algorithm("AdamW").program.body) if isinstance(s, Equation)
    ]
    source = plain_source([SPECS["AdamW"]])
    counts = [source.count(f"# {equation_text(each)}\n") for each in equations[3:]]
    assert equations[3].target == "p", "those before it are for the asserts"
    assert counts == [3] * 9


def test_a_file_steps_alone_with_no_optgen(tmp_path):
    second = PLAIN.replace("Plain", "Other").replace("/ (sqrt(v) + eps)", "/ norm(g)")
    spec = spec_file(tmp_path, IMPORTS + PLAIN + second)
    assert optgen("generate", spec, "--plain", "--out", tmp_path / "out") == 0
    assert {path.name for path in (tmp_path / "out").iterdir()} == {
        "__init__.py",
        "trial.py",
    }
    script = (
        "import sys; sys.modules['optgen'] = None; import torch, trial\n"
        "for cls in (trial.Plain, trial.Other):\n"
        "    p = torch.zeros(4); p.grad = torch.ones(4); cls([p]).step(); print(p[0].item())"
    )
    values = map(float, python("-c", script, cwd=tmp_path / "out").split())
    assert list(values) == pytest.approx([PLAIN_FIRST_STEP, -0.05])


def test_check_force_and_header_work(tmp_path, capsys):
    out, header = tmp_path / "out", tmp_path / "notice.txt"
    header.write_text("Copyright Somebody")
    words = ["generate", spec_file(tmp_path, PLAIN), "--plain", "--only", "single"]
    words += ["--out", out, "--header", header]
    assert [optgen(*words, "--check"), optgen(*words), optgen(*words, "--check")] == [
        1,
        0,
        0,
    ]
    text = (out / "trial.py").read_text()
    assert text.startswith("# Copyright Somebody\n")
    assert "--out . --plain --only single --header ../notice.txt\n" in text
    (out / "trial.py").write_text(text.replace("g.neg()", "g.abs()"))
    assert [optgen(*words, "--check"), optgen(*words)] == [1, 1]
    assert "its code was edited" in capsys.readouterr().err
    assert optgen(*words, "--force") == 0
    assert (out / "trial.py").read_text() == text


def test_native_is_refused(tmp_path, capsys):
    words = ["lion", "--plain", "--only", "single,native", "--out", tmp_path / "out"]
    assert optgen("generate", *words) == 1
    assert "plain code has no `native`" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_the_example_is_fresh(capsys):
    words = ["lion", "--plain", "--out", ROOT / "examples" / "vendored", "--check"]
    assert optgen("generate", *words) == 0, "run `make generate`"


def test_the_readme_shows_the_code_that_its_spec_gives(tmp_path):
    page = (ROOT / "README.md").read_text()
    spec = re.search(r"```python\n(# file: lion.py\n.*?)```", page, re.S)[1]
    shown = re.search(r"```py\n(.*?)```", page, re.S)[1]
    words = [spec_file(tmp_path, spec, "lion.py"), "--plain", "--out", tmp_path / "out"]
    assert optgen("generate", *words) == 0
    assert f"\n\n{shown}\n\n" in (tmp_path / "out" / "lion.py").read_text()


def lint(tool, *folders):
    words = {
        "ruff": ["check", "--isolated", "--no-cache", "--output-format=concise"],
        "mypy": ["--disallow-untyped-defs", "--cache-dir", ROOT / "build" / "mypy"],
    }
    python("-m", tool, *words[tool], *folders, cwd=folders[0])


def test_the_files_pass_ruff(folders):
    lint("ruff", *folders.values())


@pytest.mark.wide
@pytest.mark.parametrize("only", ["single,foreach,fused", "single", "foreach", "fused"])
def test_every_kind_of_spec_passes_ruff_and_mypy(only, unseen, tmp_path):  # noqa: F811
    own = []
    for index, text in enumerate([*OWN_SPECS.values(), SWAPPING, OLD_VALUES]):
        text = textwrap.dedent(text).replace("Trial", f"Trial{index}")
        own.append(spec_file(tmp_path, IMPORTS + text, f"own_{index}.py"))
    words = [ROOT / "specs", unseen, *own, "--plain", "--only", only]
    assert optgen("generate", *words, "--out", tmp_path / "out") == 0
    lint("ruff", tmp_path / "out")
    lint("mypy", tmp_path / "out")
