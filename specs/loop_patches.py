"""Patches for what a training loop does around the step: they need no `update`."""

from sympy import Min

from optgen import Shared, State, isfinite, norm, patch, skip, sum


@patch(after="g", paper="arXiv:1211.5063")
def clip_global_norm(g, *, max_grad_norm=1.0):
    """Scale the gradients down where their norm, over all parameters, is above a limit.

    Args:
        max_grad_norm: the largest norm of all gradients together
    """
    assert max_grad_norm > 0
    g = g * Min(1, max_grad_norm / (norm(g, over="model") + 1e-6))


@patch(after="g")
def skip_nonfinite(g):
    """Leave out a step in which any gradient is infinite or NaN."""
    if sum(0 if isfinite(g) else 1, over="model") > 0:
        skip()


def train(p, ema, training):
    """Puts the trained weights back. Call it before training goes on."""
    if not training:
        p, ema = ema, p
    training = True


def eval(p, ema, training):
    """Puts the average in place of the weights. Call it before evaluating or exporting."""
    if training:
        p, ema = ema, p
    training = False


@patch(after="p", methods=(train, eval))
def ema(
    p,
    # A step moves the average by less than the last place of a 16-bit number.
    ema=State("ema", init=lambda p: p, dtype="float32", exact=True),
    training=Shared("train_mode", True),
    *, ema_decay=0.999,
):
    """Keep a moving average of the weights, which `eval()` swaps in and `train()` out.

    Args:
        ema_decay: the share of the average that a step keeps
    """
    assert 0 <= ema_decay <= 1
    assert training, "the weights hold their average; call train() before step()"
    ema = ema + (1 - ema_decay) * (p - ema)


@patch(after="p", paper="arXiv:1907.08610")
def lookahead(
    p, t,
    slow_weights=State("slow_params", init=lambda p: p, exact=True),
    *, lookahead_k=5, lookahead_alpha=0.5,
):
    """Every few steps, go back to a point part of the way along them.

    Args:
        lookahead_k: the number of steps between two such returns
        lookahead_alpha: the share of those steps' way that is kept
    """
    assert lookahead_k >= 1 and lookahead_k % 1 == 0
    assert 0 <= lookahead_alpha <= 1
    if t % lookahead_k == 0:
        slow_weights = slow_weights + lookahead_alpha * (p - slow_weights)
        p = slow_weights
