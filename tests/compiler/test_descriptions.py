"""The `Args:` section of a spec, and what docstrings and `explain` make of it."""

import ast
import inspect

import pytest

import optgen as package
from optgen import specs
from optgen.backends.docstrings import class_docstring
from optgen.backends.plain import documenting
from optgen.compiler import analyse, build_plain_class
from optgen.language import vocabulary
from optgen.language.declarations import Patch
from optgen.language.reader import read_spec
from optgen.targets import resolve
from tests.compiler.helpers import IMPORTS, load, optgen, spec_file
from tests.support import SPECS, algorithm

TEXT = '''
@optimizer
def Trial(p, g, t, *, rate=0.1, ϵ=0.5, gamma=2):
    """{}"""
    p = p - rate * ϵ * gamma * g
'''
DESCRIBED = """Steps.

    Args:
        rate (Tuple(float), optional): how far (see: the paper)
            note: it goes on

        ϵ:
            the share of β

    More.
    """
DOCS = {"rate": "how far (see: the paper) note: it goes on", "ε": "the share of β"}


def docs(program):
    return {h.name: h.doc for h in program.hyperparameters if h.doc}


def documented(folder, doc):
    return read_spec(load(folder, TEXT.format(doc)))


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text,
        lambda text: text.replace("    ", "\t"),
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace("Args:", "Args:  ").replace("\n\n", "\n      \n"),
    ],
    ids=["spaces", "tabs", "BOM and CRLF", "trailing spaces"],
)
def test_the_section_moves_to_the_hyperparameters(change, tmp_path):
    path = tmp_path / "trial.py"
    path.write_bytes(change(IMPORTS + TEXT.format(DESCRIBED)).encode())
    program = read_spec(resolve([str(path)])[0].specs[0])
    assert (program.doc, docs(program)) == ("Steps.\n\nMore.", DOCS)
    assert program.warnings == ()


@pytest.mark.parametrize(
    "doc, rest, described",
    [
        ("Args:\n        rate: how\n            far\n    ", "", {"rate": "how far"}),
        ("A.\n\n    Args:\n    rate: how\n    far\n\n    B.", "A.\n\nB.", {"rate": "how far"}),
        ("A.\n    Args:\n      rate: far\n    Returns:\n      x", "A.\n\nReturns:\n  x", {"rate": "far"}),
        ("Args: see the paper", "Args: see the paper", {}),
        ("A.\n\n    Args:", "A.", {}),
        ("A.\n\n    Args:\n\n    B.", "A.\n\nB.", {}),
        ("A.\n\n    Args:\n        as in Adam\n    ", "A.\n\nNotes:\n    as in Adam", {}),
        ("Args:\n    rate: far\n    rate: near", "Notes:\nrate: near", {"rate": "far"}),
        ("Args:\n    g: a\n    params: b\n    zeal: c", "Notes:\ng: a\nparams: b\nzeal: c", {}),
    ],
)  # fmt: skip
def test_any_section_is_accepted_and_no_text_is_lost(doc, rest, described, tmp_path):
    program = documented(tmp_path, doc)
    assert (program.doc, docs(program), program.warnings) == (rest, described, ())


def test_a_misspelt_name_gets_a_warning_and_keeps_its_text(tmp_path):
    program = documented(tmp_path, "A.\n\n    Args:\n        gama: the gain\n    ")
    (warning,) = program.warnings
    assert warning.message.endswith("no argument; did you mean `gamma`?")
    assert warning.position.text[warning.position.column - 1 :] == "gama: the gain\n"
    assert "gama: the gain" in program.doc and docs(program) == {}


@pytest.mark.parametrize(
    "argument, update, doc",
    [
        ("lr=1", "lr * g", "the learning rate"),
        ("momentum=True", "g if momentum else p", ""),
        ("betas=0.5", "betas * g", ""),
        ("eps=1e-8", "g / (Abs(g) + eps)", "added to the denominator"),
        ("eps=1e-8", "g / (Abs(g) + eps) + eps", ""),
        ("eps=1e-8", "g / sqrt(g**2 + eps)", ""),
        ("eps=1e-8", "eps * sign(g)", ""),
    ],
)
def test_a_name_speaks_only_where_it_is_certain(argument, update, doc, tmp_path):
    text = f"@optimizer\ndef Trial(p, g, t, *, {argument}):\n    p = p - ({update})"
    assert read_spec(load(tmp_path, text)).hyperparameters[0].doc == doc


def test_a_patch_describes_what_it_adds_and_what_it_replaces(tmp_path):
    patched = SPECS["AdamW"].patched(specs.cautious, specs.cautious_weight_decay)
    program = read_spec(patched)
    assert docs(program)["weight_decay"].startswith("a decayed weight")
    assert "mask_floor" in docs(program) and "Args" not in program.doc
    assert "agrees with the gradient. arXiv:2411.16085" in program.doc
    text = """
        from optgen.specs import AdamW

        @patch(after="update", replaces="weight_decay")
        def pulled(update, p, weight_decay):
            update = update + weight_decay * sign(p)

        Pulled = AdamW.patched(pulled)
    """
    replaced = docs(read_spec(load(tmp_path, text)))["weight_decay"]
    assert replaced == "the strength of the weight decay"


def test_the_catalogue_describes_every_hyperparameter():
    values = (getattr(specs, name) for name in dir(specs))
    patched = [SPECS["AdamW"].patched(x) for x in values if isinstance(x, Patch)]
    for program in map(read_spec, [*SPECS.values(), *patched]):
        assert [
            h.name for h in program.hyperparameters if not h.doc
        ] == [], program.name
        assert "Notes:" not in program.doc and program.warnings == ()


def test_the_class_shows_descriptions_defaults_and_keywords(tmp_path):
    doc = f"Args:\n    rate: {'far ' * 17}\n    ϵ: {'on and ' * 20}on"
    trial = analyse(load(tmp_path, TEXT.format(doc)))
    text = class_docstring(trial, {"maximize": "whether to climb"})
    assert "far far\n        (default 0.1)\n" in text
    assert text.endswith(
        " (default 0.5)\n    gamma: default 2\n    maximize: whether to climb"
    )
    for each in (text, documenting.class_docstring(trial.program, ["single"])):
        assert max(map(len, each.splitlines())) <= 88 - 4
        assert f"ε: {'on and ' * 20}on" in " ".join(each.split())
    stable = class_docstring(algorithm("StableAdamW"))
    assert "    lr: the learning rate (required)\n" in stable


def test_a_description_stays_text(tmp_path):
    nasty = '"""three""", a \\ \\n {brace} {{ x }} %s # \x00 é\\'
    doc = repr(f"Args:\n    rate: {nasty}")
    spec = load(tmp_path, TEXT.replace('"""{}"""', doc))
    for cls in (spec.build(), build_plain_class(spec)):
        assert f"rate: {nasty}" in cls.__doc__


def test_what_only_asserts_read_is_not_shown(tmp_path):
    text = """
        @optimizer
        def Trial(p, g, t, *, lr=0.1, pair=(1, 2), limits=(0, 1), strict=True):
            used, checked = pair
            low, high = limits
            careful = strict and lr > 0
            if careful:
                room = high - low
                assert lr < room * checked
            square = g**2
            _watched = square + 1
            p = p - lr * used * g
    """
    shown = class_docstring(analyse(load(tmp_path, text))).split("\n\n")[1]
    assert [line.strip() for line in shown.splitlines()[1:]] == [
        "used, checked = pair",
        "square = g**2",
        "_watched = square + 1",
        "p = p - lr * used * g",
    ]


@pytest.mark.parametrize("flags", [[], ["--markdown"], ["--latex"]])
def test_explain_leaves_out_what_only_asserts_read(flags, capsys):
    assert optgen("explain", "adamw", *flags) == 0
    output = capsys.readouterr().out
    assert "amsgrad" in output and "needs" not in output


def test_explain_shows_the_descriptions(tmp_path, capsys):
    path = spec_file(tmp_path, IMPORTS + TEXT.format("Args:\n    rate: a | b"))
    assert [optgen("explain", path), optgen("explain", path, "--markdown")] == [0, 0]
    output = capsys.readouterr().out
    assert "    rate: a | b (default 0.1)\n" in output
    assert "| `rate` | a \\| b |\n" in output


def test_the_package_exports_every_word_of_the_vocabulary():
    body = ast.parse(inspect.getsource(vocabulary)).body
    defined = {node.name for node in body if isinstance(node, ast.FunctionDef)}
    assert {name for name in defined if name[0] != "_"} == vocabulary.WORDS
    assert all(getattr(package, x) is getattr(vocabulary, x) for x in vocabulary.WORDS)
