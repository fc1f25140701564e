"""What torch and its users expect of a plain class, and what it refuses."""

import copy
import io
import pickle
import textwrap

import pytest
import torch

from optgen.compiler import PLAIN_IMPLEMENTATIONS, build_plain_class
from tests.compiler.helpers import load
from tests.compiler.test_meaning import NAMES
from tests.plain.own_specs import SWAPPING
from tests.plain.support import (
    assert_same_bits,
    disagreements,
    plain_class,
    run,
    started,
)
from tests.support import SPECS, WIDE, params_of, random_tensors, required, take_steps

each_implementation = pytest.mark.parametrize("implementation", PLAIN_IMPLEMENTATIONS)
TRADED = "AdamW Lion SGD NAdam Prodigy SOAP CAME AdamWScheduleFree SparseAdam".split()


def through_a_file(optimizer):
    file = io.BytesIO()
    torch.save(optimizer.state_dict(), file)
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("name", SPECS if WIDE else TRADED)
def test_checkpoints_go_both_ways_in_mid_run(name):
    spec, plain = SPECS[name], plain_class(name)

    def start(cls):
        return started(
            spec, cls, required(name), torch.bfloat16, implementation="single"
        )

    unbroken, current = run(spec, start(spec.build()), range(6)), start(plain)
    for steps, cls in ((range(2), spec.build()), (range(2, 4), plain)):
        before, current = run(spec, current, steps), start(cls)
        torch._foreach_copy_(params_of(current), params_of(before))
        current.load_state_dict(through_a_file(before))
    assert_same_bits(run(spec, current, range(4, 6)), unbroken)


def test_an_old_checkpoint_of_torchs_continues_and_is_copied():
    ours, theirs = (
        cls(random_tensors([(5,)])) for cls in (plain_class("AdamW"), torch.optim.AdamW)
    )
    take_steps(theirs, range(3))
    torch._foreach_copy_(params_of(ours), params_of(theirs))
    saved = theirs.state_dict()
    kept = ("lr", "betas", "eps", "weight_decay", "params")
    saved["param_groups"] = [{key: saved["param_groups"][0][key] for key in kept}]
    saved["state"] = {0: saved["state"][0] | {"step": 3}}
    ours.load_state_dict(saved)
    for optimizer in (ours, theirs):
        take_steps(optimizer, range(3, 5))
    torch.testing.assert_close(params_of(ours), params_of(theirs))


@pytest.mark.parametrize(
    "setting, key",
    [
        ({"state_dtype": torch.int8}, "exp_avg.scale"),
        ({"rounding": "kahan"}, "compensation"),
    ],
)
def test_a_checkpoint_in_another_format_is_refused_and_changes_nothing(setting, key):
    spec, more = SPECS["AdamW"], {"dtype": torch.bfloat16, "shapes": [(64, 64), (3,)]}
    full = started(spec, spec.build(), setting | {"lr": 0.5, "foreach": False}, **more)
    ours = run(spec, started(spec, plain_class("AdamW"), {}, **more), range(1))
    before = copy.deepcopy(ours)
    with pytest.raises(ValueError, match=key):
        ours.load_state_dict(run(spec, full, range(1)).state_dict())
    assert_same_bits(ours, before)


@pytest.mark.parametrize("name", "AdamW SGD NAdam ASGD Adagrad Adafactor".split())
def test_torchs_class_continues_from_a_plain_checkpoint(name):
    settings = {"momentum": 0.9} if name == "SGD" else {}
    ours, theirs = (
        cls(random_tensors([(5,)]), **settings)
        for cls in (plain_class(name), getattr(torch.optim, name))
    )
    take_steps(ours, range(2))
    torch._foreach_copy_(params_of(theirs), params_of(ours))
    theirs.load_state_dict(through_a_file(ours))
    for optimizer in (ours, theirs):
        take_steps(optimizer, range(2, 4))
    torch.testing.assert_close(params_of(ours), params_of(theirs))


def test_a_saved_none_is_a_state_that_has_not_begun():
    ours, fresh = (plain_class("SGD")(random_tensors([(5,)]), 0.1, 0.9) for _ in "ab")
    ours.load_state_dict(ours.state_dict() | {"state": {0: {"momentum_buffer": None}}})
    for optimizer in (ours, fresh):
        take_steps(optimizer, range(2))
    assert_same_bits(ours, fresh)


def test_a_scalar_state_may_have_been_saved_as_a_float():
    ours, unbroken = (plain_class("NAdam")(random_tensors([(5,)])) for _ in "ab")
    take_steps(ours, range(2))
    saved = ours.state_dict()
    saved["state"][0]["mu_product"] = saved["state"][0]["mu_product"].item()
    ours.load_state_dict(saved)
    take_steps(ours, range(2, 4))
    take_steps(unbroken, range(4))
    assert_same_bits(ours, unbroken)


@pytest.mark.parametrize("lost", ["step", "exp_avg_sq"])
def test_a_checkpoint_that_lacks_a_state_is_refused_and_changes_nothing(lost):
    spec = SPECS["AdamW"]
    ours = run(spec, started(spec, plain_class("AdamW"), {}), range(1))
    before, saved = copy.deepcopy(ours), through_a_file(ours)
    del saved["state"][1][lost]
    with pytest.raises(ValueError, match="do not fit AdamW"):
        ours.load_state_dict(saved)
    assert_same_bits(ours, before)


def test_the_step_count_stays_on_the_cpu_whatever_the_default_device():
    (p,) = random_tensors([(3,)])
    p.grad, optimizer = torch.ones_like(p), plain_class("AdamW")([p])
    with torch.device("meta"):
        optimizer.step()
    assert optimizer.state[p]["step"].item() == 1


def test_a_tensor_hyperparameter_is_read_as_a_number():
    mixed, usual = (
        plain_class("AdamW")(random_tensors([(5,)]), betas=(0.9, beta2))
        for beta2 in (torch.tensor(0.5), 0.5)
    )
    for optimizer in (mixed, usual):
        take_steps(optimizer, range(2))
    torch.testing.assert_close(params_of(mixed), params_of(usual), rtol=0, atol=0)


def test_a_first_value_cannot_hide_the_closures_loss(tmp_path):
    text = """
        @optimizer(step=None)
        def Trial(p, loss, t, m=State("m", init=lambda loss: loss)):
            p = p - m * loss
    """
    p = torch.ones(3)
    p.grad = torch.ones(3)
    assert build_plain_class(load(tmp_path, text))([p]).step(lambda: "kept") == "kept"


def assert_refused(name, last, grad, message, **settings):
    """The parameter at fault comes last, so a late refusal would move the first."""
    first = torch.ones(2, 2)
    first.grad = torch.ones(2, 2).to_sparse() if name == "SparseAdam" else first.clone()
    last.grad = grad
    optimizer = plain_class(name)([{"params": [first]}, {"params": [last]}], **settings)
    before = copy.deepcopy(optimizer.state.get(first))
    with pytest.raises(RuntimeError, match=message):
        optimizer.step()
    assert torch.equal(first, torch.ones(2, 2))
    torch.testing.assert_close(optimizer.state.get(first), before, rtol=0, atol=0)


def test_what_cannot_be_stepped_is_refused_before_anything_changes():
    ones, sparse = torch.ones(2, 2), torch.ones(2, 2).to_sparse()
    assert_refused("AdamW", ones.clone(), sparse, "sparse")
    assert_refused("Muon", ones.clone(), sparse, "sparse")
    assert_refused("SparseAdam", ones.clone(), ones, "dense")
    assert_refused("Adagrad", ones.clone(), sparse, "not compatible", weight_decay=0.1)
    assert_refused("SOAP", ones * 1j, ones * 1j, "complex")
    assert_refused("SGDScheduleFree", ones.clone(), ones, r"train\(\)")


@pytest.fixture
def distribute(tmp_path):
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    mesh = init_device_mesh("cpu", (1,))
    yield lambda x: distribute_tensor(x.clone(), mesh, [Shard(0)])
    torch.distributed.destroy_process_group()


def test_dtensors_step_elementwise_and_are_refused_by_a_reduction(distribute):
    weights, grad = random_tensors([(2, 2), (2, 2)])
    for name in ("Lamb", "Adafactor", "Muon"):
        assert_refused(name, distribute(weights), distribute(grad), "DTensors")
    for implementation in PLAIN_IMPLEMENTATIONS:
        whole, sharded = weights.clone(), distribute(weights)
        whole.grad, sharded.grad = grad, distribute(grad)
        plain_class("AdamW")([whole, sharded], implementation=implementation).step()
        assert not torch.equal(whole, weights)
        torch.testing.assert_close(sharded.full_tensor(), whole)


@pytest.mark.parametrize(
    "name, keywords, message",
    [
        ("AdamW", {"lr": -1}, "Invalid learning rate: -1$"),
        ("AdamW", {"eps": float("nan")}, "Invalid epsilon value: nan"),
        ("SGD", {"nesterov": True}, "requires a momentum"),
        ("SGD", {"nesterov": True, "momentum": 0.9, "dampening": 0.1}, "zero damp"),
        ("Lion", {"betas": (0.9, 2)}, r"0 <= beta2 <= 1, got betas=\(0.9, 2\)"),
        ("Muon", {"adjust_lr_fn": "other"}, "other is not supported"),
        ("Lion", {"implementation": "native"}, "implementation='native'"),
        ("Lion", {"foreach": True, "fused": True}, "foreach=True, fused=True"),
        (
            "Lion",
            {"foreach": False, "implementation": "foreach"},
            r"none of \[.*\] fits",
        ),
    ],
)
def test_arguments_are_checked(name, keywords, message):
    with pytest.raises(ValueError, match=message):
        plain_class(name)([torch.ones(2, 2)], **keywords)


def test_groups_must_agree_on_what_feeds_a_shared_number():
    first, second = random_tensors([(3,), (3,)])
    groups = [{"params": [first]}, {"params": [second], "d_coef": 2.0, "lr": 0.5}]
    optimizer, before = plain_class("Prodigy")(groups), first.clone()
    with pytest.raises(ValueError, match="must agree on .*d_coef"):
        take_steps(optimizer, range(1))
    assert torch.equal(first, before) and not optimizer.state
    optimizer.param_groups[1]["d_coef"] = 1.0
    take_steps(optimizer, range(1))
    assert not torch.equal(first, before)


def test_a_group_of_the_wrong_shape_is_not_added():
    optimizer = plain_class("Muon")([torch.ones(2, 2)])
    with pytest.raises(ValueError, match="2D"):
        optimizer.add_param_group({"params": [torch.ones(2)]})
    assert len(optimizer.param_groups) == 1


@pytest.mark.parametrize(
    "keywords, chosen",
    [({}, "foreach"), ({"foreach": False}, "single"), ({"fused": True}, "fused")],
)
def test_torchs_keywords_choose_the_implementation_and_pickles_keep_it(
    keywords, chosen
):
    spec = SPECS["Prodigy"]
    optimizer = run(spec, started(spec, plain_class("Prodigy"), keywords), range(2))
    twin = pickle.loads(pickle.dumps(optimizer))
    assert optimizer.implementation == twin.implementation == chosen
    assert_same_bits(run(spec, twin, range(2, 4)), run(spec, optimizer, range(2, 4)))


@each_implementation
def test_a_scheduled_run_with_a_closure_follows_torchs(implementation):
    def train(cls, **keywords):
        torch.manual_seed(0)
        model = torch.nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last)
        idle, data = torch.ones(2, requires_grad=True), torch.randn(4, 2, 3, 3)
        optimizer = cls([*model.parameters(), idle], torch.tensor(0.1), **keywords)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=6)

        def closure():
            optimizer.zero_grad()
            loss = model(data).square().mean()
            loss.backward()
            return loss

        losses = []
        for _ in range(5):
            with torch.no_grad():
                losses.append(optimizer.step(closure=closure).item())
            scheduler.step()
        assert idle not in optimizer.state
        return losses, params_of(optimizer), model.weight.grad

    torch.testing.assert_close(
        train(plain_class("AdamW"), amsgrad=True, implementation=implementation),
        train(torch.optim.AdamW, amsgrad=True),
    )


@each_implementation
def test_a_sparse_gradient_steps_as_in_torch(implementation):
    for name, settings in (
        ("SGD", {"momentum": 0.5}),
        ("Adagrad", {}),
        ("SparseAdam", {}),
    ):
        ours, theirs = torch.ones(4, 2), torch.ones(4, 2)
        pair = [
            plain_class(name)(
                [ours], lr=0.1, implementation=implementation, **settings
            ),
            getattr(torch.optim, name)([theirs], lr=0.1, **settings),
        ]
        for rows in ([0, 2, 2], [1, 2, 1]):
            values = torch.randn(3, 2)
            for optimizer, p in zip(pair, (ours, theirs), strict=True):
                p.grad = torch.sparse_coo_tensor(
                    [rows], values, (4, 2), check_invariants=True
                )
                with torch.sparse.check_sparse_tensor_invariants():
                    optimizer.step()
        torch.testing.assert_close(ours, theirs)


@each_implementation
def test_16_bit_tensors_are_rounded_once(implementation):
    p = torch.ones(3, dtype=torch.float16)
    p.grad = torch.tensor([0, 1e-4, 1], dtype=torch.float16)
    plain_class("AdamW")(
        [p], 0.5, weight_decay=0.5, implementation=implementation
    ).step()
    assert p.tolist() == [0.75, 0.25, 0.25]


@each_implementation
@pytest.mark.parametrize("name", ["Lamb", "SOAP"])
def test_an_empty_parameter_and_autocast_change_nothing(name, implementation):
    spec, cls = SPECS[name], plain_class(name)
    usual, odd = (started(spec, cls, {}, implementation=implementation) for _ in "ab")
    odd.add_param_group({"params": [torch.ones(0, 3)]})
    with torch.autocast("cpu"):
        run(spec, odd, range(3))
    odd.param_groups.pop()
    assert_same_bits(odd, run(spec, usual, range(3)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64])
def test_methods_do_what_the_full_classes_do(dtype, tmp_path):
    for spec in (SPECS["AdamWScheduleFree"], load(tmp_path, SWAPPING)):
        pair = [
            run(spec, started(spec, cls, {"foreach": False}, dtype), range(2))
            for cls in (build_plain_class(spec), spec.build())
        ]
        for method in ("eval", "eval", "train"):
            for optimizer in pair:
                getattr(optimizer, method)()
            assert_same_bits(*pair)


@pytest.mark.parametrize("odd", ["gradient", "state"])
def test_a_light_step_widens_a_16_bit_tensor_beside_float32_weights(odd):
    p, grad, buffer = random_tensors([(64,)] * 3, dtype=torch.float32)
    grad, buffer = grad.bfloat16(), buffer.bfloat16()
    expected = p - (0.9 * buffer.float() - grad.float() / 3)
    settings = {"lr": 1, "momentum": 0.9, "dampening": 2 / 3, "maximize": True}
    optimizer = plain_class("SGD")([p], foreach=False, **settings)
    p.grad_dtype = None
    p.grad = grad if odd == "gradient" else grad.float()
    optimizer.state[p]["momentum_buffer"] = buffer if odd == "state" else buffer.float()
    optimizer.step()
    torch.testing.assert_close(p, expected)


OUR_NAMES = """entries ready param stored states keys dtype dims new shared given defaults math copy
ValueError map zip results SimpleNamespace _load""".split()


@pytest.mark.parametrize("role", ["hyperparameter", "state", "local"])
@pytest.mark.one_in(3)
def test_any_name_is_an_ordinary_name(role, tmp_path):
    names = NAMES + OUR_NAMES
    declared, lines = [], []
    if role == "hyperparameter":
        declared = ["*", *(f"{name}={i}.0" for i, name in enumerate(names))]
        lines = [f"assert {name} >= 0" for name in names]
    elif role == "state":
        declared = [f"{name}=State({name!r}, init={i})" for i, name in enumerate(names)]
    else:
        lines = [f"{name} = {i} + 0 * gamma" for i, name in enumerate(names)]
    lines += [f"N = N / 2 + {name} * gamma * lambda_" for name in names]
    head = f"@optimizer\ndef Tensor({', '.join(['N, gamma, lambda_', *declared])}):\n"
    spec = load(tmp_path, head + textwrap.indent("\n".join(lines), "    "))
    cls = build_plain_class(spec)
    assert disagreements(spec, cls, {}, shapes=[(3,)], steps=1) == {}


def test_text_stays_text(tmp_path):
    nasty = 'a "quote", \'another\', """three""", a \\ \\n {brace} %s # \x00 é\nand a line\\'
    text = f"""
        @optimizer(paper={nasty!r}, group_constants={{{nasty!r}: {nasty!r}}})
        def Trial(p, g, t, m=State({nasty!r}, dtype="float64"), *, mode={nasty!r}, lr=1.0):
            {nasty!r}
            assert lr > 0, {nasty!r}
            assert lr < 9, f"{{exp(0 * lr)}} and {{mode}}"
            assert mode == {nasty!r} or lr == 2
            m = g if first(m) and mode == {nasty!r} else m
            p = m
    """
    spec = load(tmp_path, text)
    cls = build_plain_class(spec)
    assert disagreements(spec, cls, {}, shapes=[(3,)], steps=2) == {}
    assert nasty.split("\n")[0] in cls.__doc__
    for lr, message in ((-1, nasty), (10, f"1.0 and {nasty}")):
        with pytest.raises(ValueError) as error:
            cls([torch.ones(1)], lr=lr)
        assert str(error.value) == message
