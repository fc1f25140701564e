"""`explain --set`, and its refusals."""

import pytest

from optgen import OptgenError
from optgen.specs import SGD, AdamW, Mars, MuonAdamW, Scion, agc
from tests.compiler.helpers import optgen


def equations(explanation):
    section = str(explanation).partition("Equations")[2].partition("\n\n")[0]
    return [line[4:] for line in section.splitlines()[1:]]


def test_a_switch_takes_its_branch_state_and_argument_with_it(capsys):
    assert optgen("explain", "adamw", "--set", "amsgrad=False") == 0
    text = capsys.readouterr().out
    assert text == f"{AdamW.explain(amsgrad=False)}\n"
    assert "amsgrad" not in text.partition("Cost")[0] and "v_max" not in text
    assert "state bytes per parameter: 12" in str(AdamW.explain({"amsgrad": True}))


def test_a_number_decides_tests_and_keeps_its_name_unless_it_is_0_or_1():
    explanation = SGD.explain(momentum=0.9, dampening=0, weight_decay=0, defaults=True)
    assert equations(explanation) == [
        "b = g if first(b) else momentum * b + g",
        "p = p - lr * b",
    ]
    assert r"\textbf{Constants:} momentum~$\mu = 0.9$" in explanation.latex


def test_a_part_of_a_tuple_can_go_alone():
    lines = equations(AdamW.explain(betas=(0, 0.99)))
    assert lines[0] == "beta2 = betas[1]" and "m_hat" not in "".join(lines)


def test_what_is_not_set_stays_open():
    """The constructor refuses Nesterov beside the default momentum."""
    assert "if momentum != 0:" in equations(SGD.explain(nesterov=True))


def test_defaults_fix_switches_and_no_other_number():
    assert Scion.explain(defaults=True, transpose=True).settings == {
        "transpose": True, "constraint": False, "norm_type": 1, "weight_decouple": True,
        "normalized": None, "max_scale": False, "ns_dtype": "bfloat16", "ns_gram": False,
    }  # fmt: skip


def test_a_patch_is_explained_by_itself():
    assert (
        equations(agc.explain(agc_clip=1))[0]
        == "limit = Max(norm(p, dim='unit'), agc_eps)"
    )


@pytest.mark.parametrize(
    "spec, settings, cause",
    [
        (AdamW, {"amsgrd": True}, "AdamW has no hyperparameter `amsgrd`; did you mean `amsgrad`?"),
        (AdamW, {"zzz": 1}, "it has lr, betas, eps, weight_decay, amsgrad"),
        (AdamW, {"amsgrad": "no"}, "`amsgrad` must be True or False, not 'no'"),
        (AdamW, {"lr": "fast"}, "`lr` must be a number"),
        (AdamW, {"lr": None}, "`lr` must be a number"),
        (AdamW, {"lr": object}, "must be a number, bool, string, None or a tuple"),
        (AdamW, {"betas": 0.9}, "`betas` must be 2 values like (0.9, 0.999)"),
        (AdamW, {"betas": (0.9, 1)}, "AdamW refuses betas=(0.9, 1): it needs 0 <= beta2 < 1"),
        (SGD, {"nesterov": True, "momentum": 0}, "SGD refuses momentum=0, nesterov=True"),
        (Mars, {"mars_type": "lino"}, "mars_type == 'lion'"),
        (MuonAdamW, {"ns_gram": True, "defaults": True}, "beside the defaults of its other switches: the Gram form"),
    ],
)  # fmt: skip
def test_a_bad_setting_is_named(spec, settings, cause):
    with pytest.raises(OptgenError) as caught:
        spec.explain(**settings)
    assert cause in str(caught.value)


@pytest.mark.parametrize(
    "flags, cause",
    [
        ("--set lr=1 --set lr=2", "`lr` is set to both 1 and 2"),
        ("--set lr=1 --markdown", "leave out --set"),
        ("--set rank=1", "none of these specs has a hyperparameter `rank`"),
        ("--set amsgrad=True --set momentum=-1 --latex", "SGD refuses momentum=-1"),
    ],
)
def test_the_command_prints_nothing_but_the_refusal(flags, cause, capsys):
    files = [spec.source.function.__code__.co_filename for spec in (AdamW, SGD)]
    assert optgen("explain", *files, *flags.split()) == 1
    output = capsys.readouterr()
    assert cause in output.err and not output.out
