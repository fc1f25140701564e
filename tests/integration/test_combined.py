"""`Combined` against its optimizers run side by side; FlatMuon; the look-up by name."""

import copy
import io
import pickle

import pytest
import torch
from torch.optim import lr_scheduler

from optgen import optim
from optgen.optim._runtime.combined import Combined
from tests.dropin.cases import assert_unchanged, snapshot
from tests.support import (
    SPECS,
    make,
    optimizer_class,
    params_of,
    random_tensors,
    set_gradients,
    take_steps,
)


def parameters(*shapes, dtype=torch.float32):
    return [torch.nn.Parameter(x) for x in random_tensors(shapes, dtype=dtype)]


def members(dtype=torch.float32, **keywords):
    a, b, c, d = parameters((4, 3), (5, 5), (6,), (2, 3), dtype=dtype)
    return [
        make("Muon", [a, b], lr=0.02),
        make("AdamW", [{"params": [c]}, {"params": [d], "lr": 0.1}], **keywords),
    ]


def step_side_by_side(optimizers, gradients_of):
    own = [p for optimizer in optimizers for p in params_of(optimizer)]
    for p, q in zip(own, params_of(gradients_of), strict=True):
        p.grad = q.grad.clone()
    for optimizer in optimizers:
        optimizer.step()


def assert_equal(combined, *optimizers):
    theirs = [p for optimizer in optimizers for p in params_of(optimizer)]
    torch.testing.assert_close(params_of(combined), theirs, rtol=0, atol=0)


SCHEDULES = {
    "cosine": lambda each: lr_scheduler.CosineAnnealingLR(each, 6),
    "one cycle": lambda each: lr_scheduler.OneCycleLR(each, 0.1, total_steps=8),
    "cyclic": lambda each: lr_scheduler.CyclicLR(each, 0.01, 0.1, 2),
}
MIXTURES = {
    "momentum and betas": members,
    "betas and momentum": lambda: members()[::-1],
    "betas only": lambda: [members()[1], torch.optim.NAdam(parameters((3,)))],
    "momentum only": lambda: [
        members()[0],
        make("SGD", parameters((3,)), momentum=0.5),
    ],
}


@pytest.mark.parametrize("mixture", MIXTURES)
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_one_scheduler_does_what_one_for_each_does(schedule, mixture):
    combined, apart = Combined(*MIXTURES[mixture]()), MIXTURES[mixture]()
    schedulers = [SCHEDULES[schedule](each) for each in (combined, *apart)]
    for seed in range(5):
        take_steps(combined, [seed])
        step_side_by_side(apart, combined)
        for scheduler in schedulers:
            scheduler.step()
    assert_equal(combined, *apart)


def test_the_closure_and_the_hooks_run_once():
    combined, calls = Combined(*members()), []
    combined.register_step_post_hook(lambda *_: calls.append("hook"))

    def closure():
        calls.append("closure")
        sum(p.sum() for p in params_of(combined)).backward()
        return 7

    with torch.no_grad():
        assert combined.step(closure=closure) == 7
    assert calls == ["closure", "hook"]
    assert set(combined.state) == set(params_of(combined))
    combined.zero_grad()
    assert all(p.grad is None for p in params_of(combined))


def test_a_grad_scaler_unscales_all_groups_and_skips_them_together():
    combined, apart = Combined(*members()), members()
    scaler = torch.amp.GradScaler("cpu", init_scale=4.0)
    for overflows in (False, True, False):
        combined.zero_grad()
        scaler.scale(sum(p.square().sum() for p in params_of(combined))).backward()
        if overflows:
            params_of(combined)[-1].grad[0] = torch.inf
        scaler.step(combined)
        scaler.update()
        if not overflows:
            step_side_by_side(apart, combined)
    assert_equal(combined, *apart)
    assert scaler.get_scale() == 2.0


def extended(**keywords):
    """Its groups are not in the order of its optimizers."""
    combined = Combined(*members(**keywords))
    combined.add_param_group({"params": parameters((3, 3)), "algorithm": "Muon"})
    return combined


@pytest.mark.parametrize(
    "keywords",
    [{}, {"dtype": torch.bfloat16, "rounding": "kahan", "state_dtype": torch.float32}],
    ids=["plain", "states of another dtype"],
)
def test_a_checkpoint_resumes_exactly(keywords):
    first, second = extended(**keywords), extended(**keywords)
    first.param_groups[1]["lr"] = 0.5
    take_steps(first, range(2))
    file = io.BytesIO()
    torch.save(first.state_dict(), file)
    file.seek(0)
    saved = torch.load(file, weights_only=True)
    assert [group["params"] for group in saved["param_groups"]] == [
        [0, 1],
        [2],
        [3],
        [4],
    ]
    second.load_state_dict(saved)
    for p, q in zip(params_of(second), params_of(first), strict=True):
        p.data.copy_(q)
    for each in (first, second):
        take_steps(each, range(2, 4))
    assert_equal(second, first)


def test_a_checkpoint_that_does_not_fit_changes_nothing():
    combined, twin, other = (Combined(*members()) for _ in range(3))
    take_steps(combined, range(1))
    take_steps(twin, range(1))
    take_steps(other, range(5, 8))
    saved = copy.deepcopy(other.state_dict())
    saved["param_groups"][0]["lr"] = 5.0
    saved["state"][3]["exp_avg"] = torch.zeros(9)
    with pytest.raises(ValueError, match="parameter 3 does not fit AdamW"):
        combined.load_state_dict(saved)
    with pytest.raises(ValueError, match="saved groups' algorithms"):
        combined.load_state_dict(Combined(*members()[::-1]).state_dict())
    take_steps(combined, range(1, 3))
    take_steps(twin, range(1, 3))
    assert_equal(combined, twin)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_a_copy_goes_on_alike_and_apart(duplicate):
    first = optim.Combined(
        optim.Muon(parameters((4, 3))), torch.optim.AdamW(parameters((5,)))
    )
    take_steps(first, range(2))
    second = duplicate(first)
    for each in (first, second):
        each.param_groups[1]["lr"] = 0.3
        take_steps(each, range(2, 4))
    assert_equal(second, first)


def test_optimizers_that_have_stepped_keep_their_states():
    joined, apart = members(), members()
    for each in (*joined, *apart):
        take_steps(each, range(2))
    combined = Combined(*joined)
    take_steps(combined, range(1))
    step_side_by_side(apart, combined)
    assert_equal(combined, *apart)


def test_an_added_group_takes_the_defaults_and_checks_of_its_algorithm():
    combined = extended()
    assert combined.param_groups[-1]["lr"] == 0.02
    taken = params_of(combined)[0]
    for group, message in (
        (
            {"params": parameters((3,)), "algorithm": "SGD"},
            r"one of \['Muon', 'AdamW'\], not 'SGD'",
        ),
        ({"params": parameters((3,)), "algorithm": "Muon"}, "only supports 2D"),
        ({"params": [taken], "algorithm": "AdamW"}, "more than one parameter group"),
    ):
        with pytest.raises(ValueError, match=message):
            combined.add_param_group(group)
    assert [len(each.param_groups) for each in combined.optimizers.values()] == [2, 2]
    take_steps(combined, range(1))
    assert list(combined.state[params_of(combined)[-1]]) == ["momentum_buffer"]


def test_train_and_eval_reach_the_optimizers_that_have_them():
    def build():
        free = optimizer_class("AdamWScheduleFree")(parameters((5,)))
        return [make("Muon", parameters((4, 3))), free]

    combined, apart = Combined(*build()), build()
    combined.train()
    apart[1].train()
    for seed in range(3):
        take_steps(combined, [seed])
        step_side_by_side(apart, combined)
    combined.eval()
    assert not torch.equal(params_of(combined)[1], params_of(apart[1])[0])
    apart[1].eval()
    assert_equal(combined, *apart)


def test_bad_arguments_are_refused():
    muon, adamw = members()
    for arguments, error, message in (
        ((), ValueError, "at least one"),
        (([muon, adamw],), TypeError, "one to an argument, not a list"),
        ((adamw, members()[1]), ValueError, "two optimizers are called 'AdamW'"),
        ((muon, make("SGD", params_of(muon))), ValueError, "more than one"),
        ((Combined(*members()),), TypeError, "cannot hold another"),
    ):
        with pytest.raises(error, match=message):
            Combined(*arguments)
    assert "algorithm" not in muon.param_groups[0]
    assert list(Combined(body=adamw, head=members()[1]).optimizers) == ["body", "head"]


@pytest.mark.parametrize("adjust_lr_fn", [None, "match_rms_adamw"])
@pytest.mark.parametrize("order", [torch.contiguous_format, torch.channels_last])
def test_flat_muon_is_muon_on_kernels_as_matrices(order, adjust_lr_fn):
    values = random_tensors([(4, 3, 2, 2), (9, 2, 1, 2)], dtype=torch.float64)
    kernels = [x.clone(memory_format=order) for x in values]
    matrices = [x.flatten(1) for x in values]
    ours = make("FlatMuon", kernels, adjust_lr_fn=adjust_lr_fn)
    theirs = make("Muon", matrices, adjust_lr_fn=adjust_lr_fn)
    for seed in range(3):
        set_gradients(ours, seed)
        for matrix, kernel in zip(matrices, kernels, strict=True):
            matrix.grad = kernel.grad.flatten(1)
        ours.step()
        theirs.step()
    flattened = [kernel.flatten(1) for kernel in kernels]
    torch.testing.assert_close(flattened, matrices, rtol=1e-12, atol=1e-12)
    with pytest.raises(ValueError, match="two dimensions or more"):
        make("FlatMuon", parameters((3,)))


def test_every_class_is_found_by_its_name_in_any_case():
    for name in SPECS:
        for spelling in (name, name.lower(), name.upper()):
            assert optim.get(spelling) is getattr(optim, name)
    assert optim.get("sparse_adam") is optim.get("sparse-adam") is optim.SparseAdam
    assert optim.get("lbfgs") is torch.optim.LBFGS
    for wrong in ("adamv", "", None):
        with pytest.raises(ValueError, match=f"called {wrong!r}; there are .*AdamW"):
            optim.get(wrong)


@pytest.mark.parametrize("order", [1, -1])
def test_a_group_with_no_algorithm_joins_the_rest(order):
    combined = Combined(*members()[::order])
    combined.add_param_group({"params": parameters((3, 3), (3,))})
    take_steps(combined, range(1))
    assert combined.param_groups[-1]["algorithm"] == "AdamW"
    assert "exp_avg" in combined.state[params_of(combined)[-1]]


def test_momentum_in_every_group_leaves_the_betas_alone():
    combined, apart = Combined(*members()), members()
    for each in (combined, *apart):
        for group in each.param_groups:
            group["momentum"] = 0.5
    for seed in range(2):
        take_steps(combined, [seed])
        step_side_by_side(apart, combined)
    assert_equal(combined, *apart)


@pytest.mark.parametrize("earlier_steps", [0, 2])
def test_an_error_in_a_later_member_leaves_no_earlier_one_stepped(earlier_steps):
    combined = Combined(*members())
    take_steps(combined, range(earlier_steps))
    set_gradients(combined, 5)
    last, before = params_of(combined)[-1], snapshot(combined)
    last.grad = last.grad.to_sparse()
    with pytest.raises(RuntimeError, match="sparse"):
        combined.step()
    assert_unchanged(combined, before)


def test_questions_about_a_parameter_go_to_its_member():
    muon, adamw = members()
    (foreign,) = parameters((3,), dtype=torch.bfloat16)
    combined = Combined(muon, adamw, torch.optim.SGD([foreign]))
    take_steps(combined, range(1))
    *ours, _ = params_of(combined)
    assert set(combined.routes()) == set(ours)
    assert "m_hat" in combined.inspect(ours[-1])
    assert "m_hat" not in combined.inspect(ours[0])
    adamw.full_precision = lambda p: p + 1
    assert torch.equal(combined.full_precision(ours[-1]), ours[-1] + 1)
    torch.testing.assert_close(combined.full_precision(foreign), foreign.float())
    with pytest.raises(TypeError, match="SGD is not a generated"):
        combined.inspect(foreign)
    with pytest.raises(ValueError, match="not one of"):
        combined.inspect(torch.ones(1))


def test_dequantize_reaches_the_members_that_take_it():
    class Marking(torch.optim.SGD):
        def state_dict(self, dequantize=False):
            saved = super().state_dict()
            saved["param_groups"][0]["asked"] = dequantize
            return saved

    combined = Combined(torch.optim.Adam(parameters((3,))), Marking(parameters((3,))))
    for asked in (False, True):
        _, group = combined.state_dict(dequantize=asked)["param_groups"]
        assert group["asked"] is asked and group["params"] == [1]


def test_a_subclass_may_use_any_private_name():
    own = set(vars(Combined)) - set(dir(torch.optim.Optimizer))
    private = {name for name in own if name[0] == "_" and "__" not in name}
    assert private == {"_step_supports_amp_scaling"}  # GradScaler reads it.
