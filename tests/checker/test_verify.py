"""`optgen verify` fails wrong code, passes right code, and says what it has not shown."""

import functools
import re
import sys
import textwrap

import pytest
import torch

from optgen import compiler, operations
from optgen.checking.agreement import DTYPES, hold
from optgen.checking.judging import LARGE, Finding
from optgen.language.reader import read_spec
from optgen.targets import resolve
from tests.checker.helpers import checked, checker_for
from tests.compiler.helpers import IMPORTS, PLAIN, load, optgen, spec_file
from tests.support import ROOT, SPECS

SINGLE = ("--only", "single")


def miscopied(name, right, wrong, tmp_path):
    """The catalogue's spec, with one piece of its text replaced."""
    text = (ROOT / "specs" / f"{name.lower()}.py").read_text()
    assert right in text
    path = spec_file(tmp_path, text.replace(right, wrong))
    return read_spec(resolve([str(path)])[0].specs[0])


def verify(text, tmp_path, capsys, *flags):
    """The exit status, and all that was printed."""
    path = spec_file(tmp_path, IMPORTS + textwrap.dedent(text))
    status = optgen(
        "verify", path, *(flags if "--only" in flags else (*SINGLE, *flags))
    )
    return status, "".join(capsys.readouterr())


@pytest.fixture
def plant(monkeypatch):
    """Replaces text in the code that is generated from now on."""

    def replace(right, wrong):
        source = compiler.module_source

        def planted(*arguments):
            assert re.search(right, text := source(*arguments))
            return re.sub(right, wrong, text)

        monkeypatch.setattr(compiler, "module_source", planted)

    return replace


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    "name, right, wrong",
    [
        ("AdamW", "(1 - lr * weight_decay) * p", "p"),
        ("AdamW", "(sqrt(v_hat) + eps)", "sqrt(v_hat)"),
        ("Muon", "- lr * ratio", "- 1.2 * lr * ratio"),
        ("Muon", "range(steps)", "range(steps - 1)"),
        ("SOAP", "v = reshape(take(reshape(v, (rows, -1)), order), shape(p))", "pass"),
        ("Prodigy", "d = Min(d_max, growth_rate", "unused = Min(d_max, growth_rate"),
    ],
    ids=[
        "no decay",
        "no eps",
        "a long step",
        "a round short",
        "no permutation",
        "one d",
    ],
)
@pytest.mark.one_in(5)
def test_a_wrong_optimizer_fails_in_every_dtype(name, right, wrong, dtype, tmp_path):
    row = checked(name, miscopied(name, right, wrong, tmp_path), dtypes=[dtype])
    assert re.search("(parameter|shared) .*at step", row.faults()[dtype].fault)


def test_a_long_step_shows_in_the_run_with_the_casts_too(tmp_path):
    wrong = miscopied("Muon", "- lr * ratio", "- 1.1 * lr * ratio", tmp_path)
    checker, finding = checker_for("Muon"), Finding()
    make = functools.partial(compiler.build_class(wrong), **checker.cases[1].settings)
    hold(checker.judge(1, torch.float32, casts=True), make, finding)
    assert finding.fault


@pytest.mark.parametrize(
    "name",
    [n if n in ("SOAP", "Muon", "Prodigy") else pytest.param(n, marks=pytest.mark.wide) for n in SPECS],
)  # fmt: skip
@pytest.mark.one_in(2)
def test_a_right_optimizer_passes_with_all_of_it_reached(name):
    checker = checker_for(name)
    row = checked(name, checker.program)
    assert (row.faults(), row.doubt(checker.program)) == ({}, None)
    assert max(finding.error for finding in row.findings.values()) < LARGE
    assert list(map(str, checker.search.unreached())) == []


def test_a_sound_spec_passes_even_strictly(tmp_path, capsys):
    status, output = verify(
        PLAIN, tmp_path, capsys, "--only", "single,native", "--strict"
    )
    assert status == 0 and len(output.splitlines()) == 4
    assert len(re.findall(r"Plain +cpu +\w+( +\S+){4} +ok", output)) == 2


def test_wrong_code_fails_with_its_tensor_step_and_settings(plant, tmp_path, capsys):
    plant("_foreach_sqrt", "_foreach_abs")
    status, output = verify(PLAIN, tmp_path, capsys, "--only", "single,foreach")
    assert status == 1
    assert re.search("single.* ok", output) and re.search("foreach.* DISAGREES", output)
    assert (
        "float64: the parameter of shape (6, 6) at step 1, with lr=0.1, beta=0.75"
        in output
    )


def test_plain_code_is_checked_when_it_is_asked_for(monkeypatch, tmp_path, capsys):
    assert verify(PLAIN, tmp_path, capsys, "--plain")[0] == 0
    source = compiler.plain_source
    monkeypatch.setattr(
        compiler, "plain_source", lambda *a: source(*a).replace(".sqrt(", ".abs(")
    )
    assert verify(PLAIN, tmp_path, capsys, "--plain")[0] == 1


def test_the_reference_takes_no_meaning_from_the_compilers_table(
    monkeypatch, tmp_path, capsys
):
    monkeypatch.setitem(
        operations.BY_WRITTEN_NAME, "Max", operations.OPERATIONS["minimum"]
    )
    text = PLAIN.replace("sqrt(v) + eps", "Max(sqrt(v), eps)")
    assert verify(text, tmp_path, capsys)[0] == 1


RARE = """
@optimizer
def Rare(p, g, t, *, lr=0.1, warmup=500, mode="a", on=False, deep=False):
    rows = shape(p)[0]
    if {test}:
        g = {value}
    p = p - lr * g * (warmup > 0) * (mode != "c") * (1 + on + deep)
"""
RARE_TESTS = [
    "t > 100", "t % 1000 == 7 and t > 7", "t == 2 * warmup", "rows > 256", "numel(p) > 5000",
    "ndim(p) == 5", "amax(g) > 5000", "mode == 'b' and on and deep and t > 40",
]  # fmt: skip


@pytest.mark.parametrize("test", RARE_TESTS)
@pytest.mark.one_in(2)
def test_a_crash_in_a_rare_arm_is_reached(test, plant, tmp_path, capsys):
    plant(r"torch\.tanh\(|\.tanh_?\(", r"\g<0>1 / 0, ")
    if (
        "amax" in test
    ):  # Both arms of a test on tensors are computed, so it must not crash.
        plant(r"tanh(_?)\(1 / 0, ", r"sin\1(")
    status, output = verify(RARE.format(test=test, value="tanh(g)"), tmp_path, capsys)
    assert status == 1 and "DISAGREES" in output
    assert "amax" in test or "it raises ZeroDivisionError at step" in output


@pytest.mark.parametrize("test", ["t > 100", "rows > 256"])
def test_a_misfit_in_a_rare_arm_is_reported_with_its_equation(test, tmp_path, capsys):
    status, output = verify(RARE.format(test=test, value="g @ g"), tmp_path, capsys)
    assert status == 1
    assert re.search(
        r"`g = g @ g` on line 8, .* no value for \(.*\) and \(.*\)", output
    )


def test_what_was_never_reached_is_named(tmp_path, capsys):
    text = """
        @optimizer
        def Trial(p, g, t, m=State("m"), *, lr=0.1):
            if t < 0:
                m = m + g
            p = p - lr * (m + Max(g**2, -1) + (g if norm(g) >= 0 else 0))
    """
    status, output = verify(text, tmp_path, capsys)
    assert status == 0
    assert set(re.findall(r"trial.py:(\d+):\d+: not checked: (.*)", output)) == {
        ("5", "`m` never changed its value"),
        ("7", "`m = m + g` was never reached"),
        ("8", "`Max(g**2, -1)` never took `-1`"),
        ("8", "`norm(g) >= 0` was never false"),
    }
    assert verify(text, tmp_path, capsys, "--strict")[0] == 1


def test_a_step_that_rounding_decides_is_inconclusive(tmp_path, capsys):
    text = """
        @optimizer
        def Trial(p, g, t, *, lr=0.1):
            p = p - lr * cos(1e30 * (g / 3 * lr / 7))
    """
    status, output = verify(text, tmp_path, capsys)
    assert status == 0 and " ok" not in output
    assert (
        "inconclusive" in output and "rounding alone can move the parameter" in output
    )
    assert verify(text, tmp_path, capsys, "--strict")[0] == 1


def test_singular_vectors_may_point_either_way(monkeypatch, tmp_path, capsys):
    text = """
        @optimizer
        def Trial(p, g, t, U=State("U", shape=lambda p: (shape(p)[0], 2)), *, lr=0.1):
            assert ndim(p) == 2 and Min(shape(p)[0], shape(p)[1]) >= 2
            left, _, _ = svd(g)
            U = 0.5 * U + leading(left, 2)
            p = p - lr * U @ (U.T @ g)
    """
    svd = torch.linalg.svd

    def another_solver(x, **options):
        u, s, vh = svd(x, **options)
        sign = -1 if "runtime" in sys._getframe(2).f_code.co_filename else 1
        return sign * u, s, sign * vh

    monkeypatch.setattr(torch.linalg, "svd", another_solver)
    status, output = verify(text, tmp_path, capsys, "--steps", "3", "--samples", "0")
    assert status == 0 and " ok" in output, output


@pytest.mark.parametrize(
    "body",
    [
        "rows, _ = shape(p); assert rows % 64 == 0; p = p - g * (1 + blocks)",
        "assert numel(p) >= 3000 and ndim(p) == 1; p = p - g * (1 + blocks)",
        "assert blocks % 1 == 0; p = p - g * (1 + blocks)",
        "p = p - (g if blocks == 0 else reshape(tanh(reshape(g, (blocks, -1))), shape(p)))",
        "x = g\n    for _ in range(blocks):\n        x = tanh(x)\n    p = p - x",
    ],
)
def test_shapes_and_whole_numbers_are_chosen_to_fit(body, tmp_path, capsys):
    text = f"@optimizer\ndef Trial(p, g, t, *, blocks=0):\n    {body}\n"
    status, output = verify(text, tmp_path, capsys, "--strict")
    assert status == 0, output


@pytest.mark.parametrize(
    "arguments, lines",
    [
        ("total", "assert total >= 1000; p = p - g * t / total"),
        ("beta, eps", "assert 0.9 <= beta < 1 and 0 < eps < 1e-3; p = p - beta * g / (1 + eps)"),
        ("warm, total", "assert 0 < warm < total; p = p - g * warm / total"),
        ("lr=(0.1, 0.2)", "a, b = lr; p = p - a * g - b * p"),
    ],
)  # fmt: skip
def test_arguments_are_chosen_to_fit(arguments, lines, tmp_path, capsys):
    text = f"@optimizer\ndef Trial(p, g, t, *, {arguments}):\n    {lines}\n"
    status, output = verify(text, tmp_path, capsys, "--strict", "--shape", "3")
    assert status == 0, output


def test_one_step_moves_a_new_state(tmp_path, capsys):
    assert verify(PLAIN, tmp_path, capsys, "--strict", "--steps", "1")[0] == 0


@pytest.mark.parametrize(
    "flags, status",
    [
        ((), 0),
        (("--shape", "3x1237"), 1),
        (("--set", "lr=0.123"), 1),
        (("--steps", "13"), 1),
    ],
)
def test_the_users_own_shapes_settings_and_length_are_run(
    flags, status, plant, tmp_path, capsys
):
    fault = "p.shape == (3, 1237) or s.minus_lr == -0.123 or s.t == 13"
    plant(r"    # p = p - ", rf"    assert not ({fault})\n\g<0>")
    text = "@optimizer\ndef Trial(p, g, t, *, lr=0.1):\n    p = p - lr * (g + t * p)\n"
    assert verify(text, tmp_path, capsys, *flags)[0] == status


@pytest.mark.parametrize(
    "flags, words",
    [
        (("--set", "bta=0.5"), "did you mean `beta`?"),
        (("--set", "lr=fast"), "lr must be a number"),
        (("--shape", "4", "--set", "lr=-1"), "needs lr > 0"),
    ],
)
def test_a_bad_request_is_refused(flags, words, tmp_path, capsys):
    status, output = verify(PLAIN + "    assert lr > 0\n", tmp_path, capsys, *flags)
    assert status == 1 and words in output


def test_a_nan_is_traced_to_its_input_and_equation(tmp_path, capsys):
    status, output = verify(PLAIN.replace(" + eps", " + 0 * eps"), tmp_path, capsys)
    assert status == 0
    assert "a zero gradient gives NaN or infinity in `update = g / (sqrt(v)" in output


@pytest.mark.inductor
def test_only_compiled_runs_stand_under_the_name_fused(monkeypatch, tmp_path, capsys):
    from torch._inductor import compile_fx

    compiled, compile_graph = [], compile_fx.compile_fx

    def recording(graph, examples, *rest, **keywords):
        compiled.extend(x.dtype for x in examples if isinstance(x, torch.Tensor))
        return compile_graph(graph, examples, *rest, **keywords)

    monkeypatch.setattr(compile_fx, "compile_fx", recording)
    text = "@optimizer\ndef Labelled(p, g, t, *, lr=0.1):\n    p = p - lr * g\n"
    status, output = verify(text, tmp_path, capsys, "--only", "fused")
    assert status == 0 and set(compiled) == {torch.float32}
    assert re.search(r"cpu +fused +- +[\d.e+-]{7} +- +- +ok", output)
    assert re.search(r"cpu +fused \(uncompiled\) +\S+ +- +\S+ +\S+ +ok", output)
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    output = verify(text, tmp_path, capsys, "--only", "fused")[1]
    assert re.search("cpu +fused +not run: torch.compile is turned off", output)


def test_unpacking_the_shape_rules_out_other_ranks(tmp_path, capsys):
    text = """
    @optimizer
    def Trial(p, g, t):
        rows, columns = shape(p)
        p = p - reshape(g, (rows, columns)) / rows
    """
    assert verify(text, tmp_path, capsys)[0] == 0
    status, printed = verify(text, tmp_path, capsys, "--shape", "2x3x4")
    assert status != 0 and "as many values as names" in printed


def test_a_size_that_is_divided_by_zero_is_a_misfit(tmp_path, capsys):
    text = """
    @optimizer
    def Trial(p, g, t, s=State("s", shape=lambda size: (8 / size, 1)), *, size=2):
        s = s + mean(g)
        p = p - mean(s) * g
    """
    status, printed = verify(text, tmp_path, capsys, "--set", "size=0")
    assert status != 0 and "does not broadcast to (inf" in printed
    p = torch.zeros(2)
    p.grad = torch.ones(2)
    with pytest.raises(ValueError, match=r"'s' would have the sizes \(inf"):
        load(tmp_path, text).build()([p], size=0, implementation="single").step()
