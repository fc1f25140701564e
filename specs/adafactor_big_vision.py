from sympy import Max, Min, sqrt

from optgen import Peer, State, machine_eps, mean, ndim, optimizer, reduced_shape, shape
from optgen.specs.adafactor import rms

FLOAT16_EPS = 2.0**-10


def longest(p, besides=-1):
    """The longest dimension but `besides`. Of two equal ones, it is the later."""
    best = 0
    for dim in range(5):
        best = Max(best, 0 if dim == besides or dim >= ndim(p) else 10 * shape(p)[dim] + dim)
    return best % 10


@optimizer(
    paper="Zhai et al., Scaling Vision Transformers, arXiv:2106.04560",
    follows="timm.optim.AdafactorBigVision",
    peer=Peer(unused=("momentum_dtype",), only={"caution": False, "corrected_weight_decay": False}),
    keywords="* eps weight_decay clipping_threshold unscaled_wd maximize",
    complex=False,
)
def AdafactorBigVision(
    p, g, t,
    row=State("exp_avg_sq_r", shape=lambda p: reduced_shape(p, longest(p))),
    col=State("exp_avg_sq_c", shape=lambda p: reduced_shape(p, longest(p, longest(p)))),
    v=State("exp_avg_sq"), m=State("exp_avg"),
    *, lr=1.0, min_dim_size_to_factor=16, decay_rate=0.8, decay_offset=0, beta2_cap=0.999,
    momentum=0.9, eps=None, weight_decay=0.0, clipping_threshold=None, unscaled_wd=False,
):
    """Adafactor over the two longest dimensions, with momentum and an absolute step size.

    Args:
        min_dim_size_to_factor: factor only where two dimensions are at least this long
        decay_rate: a new squared gradient has the weight t to the power of minus this
        decay_offset: the steps before that weight starts to fall
        beta2_cap: the largest decay rate of the second moment
        momentum: the decay rate of the update's average, or None for no average
        eps: added to the squared gradient; None is 1e-30, or 1e-7 in float16
        weight_decay: each step shrinks the weights by lr times this
        clipping_threshold: the largest root mean square of an update, unless None
        unscaled_wd: do not scale the decay by lr
    """
    assert ndim(p) <= 5
    assert lr >= 0
    assert decay_rate >= 0
    assert 0 <= beta2_cap <= 1
    assert momentum is None or 0 <= momentum < 1
    assert eps is None or eps >= 0
    assert weight_decay >= 0
    assert clipping_threshold is None or clipping_threshold > 0

    beta2 = Min(beta2_cap, 1 - Max(t - decay_offset, 1) ** -decay_rate)
    tiny = 1e-7 if machine_eps(p) == FLOAT16_EPS else 1e-30
    square = g**2 + (tiny if eps is None else eps)
    second = longest(p, besides=longest(p))
    if ndim(p) > 1 and shape(p)[second] >= min_dim_size_to_factor:
        row = beta2 * row + (1 - beta2) * mean(square, dim=longest(p))
        col = beta2 * col + (1 - beta2) * mean(square, dim=second)
        update = g / sqrt(row / mean(row, dim=second)) / sqrt(col)
    else:
        v = beta2 * v + (1 - beta2) * square
        update = g / sqrt(v)
    if clipping_threshold is not None:
        update = update / Max(1, rms(update) / clipping_threshold)
    if momentum is not None:
        m = momentum * m + (1 - momentum) * update
        update = m
    if weight_decay != 0:
        p = (1 - (1 if unscaled_wd else lr) * weight_decay) * p
    p = p - lr * update
