"""Patches that serve any spec whose direction is called `update`."""

from sympy import Abs, Max, Min, sign, sqrt

from optgen import Shared, State, first, machine_eps, mean, ndim, norm, old, patch, sum

FLOAT32_EPS = 2.0**-23


@patch(after="update", paper="arXiv:2411.16085")
def cautious(update, g, *, mask_floor=1e-3):
    """Step only where the update agrees with the gradient.

    Args:
        mask_floor: the least share of agreeing elements that the update is divided by
    """
    assert mask_floor > 0
    mask = 1 if update * g > 0 else 0
    update = update * mask / Max(mean(mask), mask_floor)


@patch(after="update", paper="arXiv:2412.17107")
def grams(update, g):
    """Take the size from the update, and the sign from the gradient."""
    update = Abs(update) * sign(g)


@patch(after="update", paper="arXiv:1904.00962")
def trust_ratio(update, p):
    """Give the update the norm of the parameter."""
    weights, direction = norm(p), norm(update)
    update = update * (weights / direction if weights > 0 and direction > 0 else 1)


@patch(after="update", paper="arXiv:1804.04235")
def clip_update(update, *, update_threshold=1.0):
    """Scale the update down where its root mean square is above a threshold.

    Args:
        update_threshold: the largest root mean square of an update
    """
    assert update_threshold > 0
    update = update / Max(1, sqrt(mean(update**2)) / update_threshold)


@patch(after="g", paper="arXiv:2102.06171")
def agc(p, g, *, agc_clip=0.01, agc_eps=1e-3):
    """Clip each unit's gradient to a share of that unit's weights.

    Args:
        agc_clip: the largest ratio of a unit's gradient norm to its weight norm
        agc_eps: the least weight norm that a unit is taken to have
    """
    assert agc_clip > 0
    assert agc_eps >= 0
    limit = agc_clip * Max(norm(p, dim="unit"), agc_eps)
    g = g * Min(1, limit / Max(norm(g, dim="unit"), 1e-6))


@patch(after="g", paper="arXiv:2004.01461")
def centralize(p, g):
    """Take the mean out of each unit's gradient; vectors stay as they are."""
    if ndim(p) > 1:
        g = g - mean(g, dim="unit")


@patch(after="g", paper="arXiv:2501.04697")
def orthograd(p, g):
    """Keep the part of the gradient that is orthogonal to the weights, at full norm."""
    h = g - p * (sum(p * g) / (sum(p**2) + 1e-30))
    # Of a gradient along the weights, only rounding error is left: it is not scaled up.
    noise = 4 * Min(machine_eps(p), FLOAT32_EPS) * norm(g)
    g = h * (0 if norm(h) <= noise else norm(g) / (norm(h) + 1e-30))


@patch(after="update", replaces="weight_decay", paper="arXiv:2510.12402")
def cautious_weight_decay(update, p, lr, weight_decay):
    """Decay only where the update and the weight have the same sign.

    Args:
        weight_decay: a decayed weight shrinks by lr times this
    """
    p = (1 - lr * weight_decay) * p if update * p >= 0 else p


@patch(after="update", replaces="weight_decay", paper="arXiv:2506.02285")
def corrected_decay(p, lr, weight_decay, max_lr=Shared("max_lr_snapshot", lambda lr: lr)):
    """Let the weight decay fall with the learning rate, from the constructor's.

    Args:
        weight_decay: each step shrinks the weights by this times lr**2 / the constructor's lr
    """
    max_lr = max_lr  # It keeps its first value.
    p = (1 - lr * weight_decay * (lr / max_lr if max_lr > 0 else 1)) * p


@patch(after="p", replaces="weight_decay", discards=True, paper="arXiv:2606.16899")
def hyperball(
    p, update, lr, weight_decay,
    init_norm=State("init_norm", shape="scalar", dtype="float32"),
):
    """Keep each matrix at its first norm, and step by `lr` times that norm.

    Args:
        weight_decay: adds this multiple of the weights to the update, before that is scaled
    """
    if ndim(p) > 1:
        if first(init_norm):
            init_norm = norm(old(p))
        direction = update + weight_decay * old(p)
        p = old(p) - lr * init_norm * direction / Max(norm(direction), 1e-12)
        p = p * init_norm / Max(norm(p), 1e-12)
    else:
        p = p - lr * weight_decay * old(p)
