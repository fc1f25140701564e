"""The cases that these tests run over, and an optimizer of ours beside torch's."""

import copy
import functools

import pytest
import torch
from torch.testing import assert_close

from optgen.checking.admission import accepted_shapes
from tests.configurations import configurations
from tests.support import (
    IMPLEMENTATIONS,
    SPECS,
    algorithm,
    make,
    optimizer_class,
    params_of,
    random_tensors,
    set_gradients,
    shapes_for,
)

TORCH_NAMES = [
    name
    for name, value in vars(torch.optim).items()
    if isinstance(value, type) and name not in ("Optimizer", "LBFGS")
]
SMALL = [(4, 6), (7,), (3, 2, 5), (), (5, 5)]
WITH_LARGE = [(5, 7), (257, 259)]
each_implementation = pytest.mark.parametrize("implementation", IMPLEMENTATIONS)


def rule_of(name):
    return optimizer_class(name).rule


def sweep(names=SPECS, turn=0):
    """Each name in each implementation. `make test` takes one of them for each name, and
    `turn` lets tests take different ones."""
    count = len(IMPLEMENTATIONS)
    cases = [
        pytest.param(
            name, each, marks=[pytest.mark.wide] * bool((i + j + turn) % count)
        )
        for i, name in enumerate(names)
        for j, each in enumerate(IMPLEMENTATIONS)
    ]
    return pytest.mark.parametrize("name, implementation", cases)


def specs_where(test):
    return [name for name in SPECS if test(rule_of(name))]


def is_dense(rule):
    return rule.sparse != "only"


@functools.cache
def busy_settings(name):
    """Settings with about half of the spec's switches turned."""
    *others, settings = configurations(algorithm(name), optimizer_class(name), 1)
    if name not in TORCH_NAMES:
        shapes, cls = shapes_for(name, SMALL), optimizer_class(name)
        candidates = (settings, *reversed(others))
        return next(x for x in candidates if accepted_shapes(cls, x, shapes) == shapes)
    # The installed torch must take them too, and may predate one of the values.
    for each in (settings, *reversed(others)):
        if "maximize" not in rule_of(name).group_keys:
            each.pop("maximize", None)
        if accepted_shapes(getattr(torch.optim, name), each):
            return each


def parameters(name, shapes=SMALL, dtype=torch.float64):
    shapes = [s for s in shapes if s or rule_of(name).sparse != "only"]
    drawn = random_tensors(shapes_for(name, shapes), dtype=dtype)
    return list(map(torch.nn.Parameter, drawn))


def fresh(name, implementation, shapes=SMALL, dtype=torch.float64, **keywords):
    params = parameters(name, shapes, dtype)
    return make(name, params, implementation=implementation, **keywords)


def snapshot(optimizer):
    """The parameters and their states, in a form that `assert_close` compares."""
    return [
        {"p": p.detach().clone()}
        | {
            key: value.detach().to_dense().clone() if torch.is_tensor(value) else value
            for key, value in optimizer.state.get(p, {}).items()
        }
        for p in params_of(optimizer)
    ]


def assert_unchanged(optimizer, before):
    assert_close(snapshot(optimizer), before, rtol=0, atol=0)


def assert_alike(optimizer, other, tolerance=1e-9, **more):
    assert_close(
        snapshot(optimizer), snapshot(other), rtol=tolerance, atol=tolerance, **more
    )


def without_parameters(optimizer):
    return [group | {"params": None} for group in optimizer.param_groups]


class Pair:
    """Ours, and torch's single-tensor code in float64, from the same start."""

    def __init__(
        self, name, implementation, shapes=SMALL, dtype=torch.float64, **keywords
    ):
        self.name, self.tolerance = name, 1e-9 if dtype is torch.float64 else 1e-5
        self.ours = fresh(
            name, implementation, shapes, dtype, **copy.deepcopy(keywords)
        )
        self.start = [p.detach().double().clone() for p in params_of(self.ours)]
        keywords.pop("capturable", None)  # torch has it on accelerators only.
        self.theirs = getattr(torch.optim, name)(
            [torch.nn.Parameter(p.clone()) for p in self.start], **keywords
        )
        self.count = 0

    def __iter__(self):
        return iter((self.ours, self.theirs))

    def step(self, times=1, without=()):
        for _ in range(times):
            self.count += 1
            for optimizer in self:
                set_gradients(optimizer, self.count)
                for index in without:
                    params_of(optimizer)[index].grad = None
                optimizer.step()

    def check(self):
        ours, theirs = snapshot(self.ours), snapshot(self.theirs)
        if self.name == "Muon":  # It orthogonalises in bfloat16.
            for mine, other, start in zip(ours, theirs, self.start, strict=True):
                p, expected = mine.pop("p"), other.pop("p")
                assert (p - expected).norm() <= 0.05 * (expected - start).norm()
        exact = self.tolerance < 1e-5
        assert_close(
            ours, theirs, rtol=self.tolerance, atol=self.tolerance, check_dtype=exact
        )


def stands_alone(rule):
    """Whether a parameter's step depends on no other parameter."""
    return not rule.totals and not rule.shared


def stepped(
    name,
    implementation,
    start,
    gradients,
    shapes=WITH_LARGE,
    dtype=torch.float32,
    **keywords,
):
    """Each parameter and its state, after steps on tensors that are full of one number."""
    params = [torch.full(shape, start, dtype=dtype) for shape in shapes]
    optimizer = make(name, params, implementation=implementation, **keywords)
    for gradient in gradients:
        for p in params:
            p.grad = torch.full_like(p, gradient)
        optimizer.step()
    return [(p, optimizer.state[p]) for p in params]
