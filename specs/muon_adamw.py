from sympy import sqrt

from optgen import Shared, State, nesting, optimizer
from optgen.specs.adam import check_adam_arguments
from optgen.specs.muon_blocks import (
    adamw_share,
    as_blocks,
    joined,
    layout,
    mean_height,
    shape_factor,
    takes_muon,
)
from optgen.specs.orthogonalization import check_newton_schulz, newton_schulz


@optimizer(
    paper="Liu et al., Muon is Scalable for LLM Training, arXiv:2502.16982",
    follows="timm.optim.Muon",
    keywords="* adamw_lr fallback_lr_scale betas use_muon batch_dims split ns_dtype ns_gram maximize",
    complex=False,
    blockwise=("batch_dims", "split"),
)
def MuonAdamW(
    p, g, t,
    b=State("momentum_buffer"), m=State("exp_avg"), v=State("exp_avg_sq"),
    base_lr=Shared("base_lr", lambda lr: lr),
    *, lr=0.02, weight_decay=0, momentum=0.95, nesterov=False, ns_steps=5,
    ns_coefficients="quintic", eps=1e-7, safety_factor=1.0, adjust_lr_fn="match_rms_adamw",
    adamw_lr=None, fallback_lr_scale=1.0, betas=(0.9, 0.95),
    use_muon=None, batch_dims=0, split=None, ns_dtype="bfloat16", ns_gram=False,
):
    """Muon for matrices and convolution kernels, and AdamW for the rest.

    Args:
        weight_decay: each step shrinks the weights by their learning rate times this
        momentum: the decay rate of Muon's momentum
        nesterov: blend the gradient with the momentum once more, in AdamW too
        ns_steps: the number of Newton-Schulz rounds
        ns_coefficients: (a, b, c), a table with such a row for each round, or "original",
            "quintic", "polar_express" or "polar_express_safer"
        eps: added to AdamW's denominator, and the least norm that a matrix is divided by
        safety_factor: multiplies the norm that a matrix is divided by
        adjust_lr_fn: how lr follows a matrix's shape: "match_rms_adamw", "original",
            "rms_to_rms", or None for not at all
        adamw_lr: AdamW's learning rate while lr is the constructor's; it follows lr from there
        fallback_lr_scale: AdamW's learning rate as a multiple of lr, where adamw_lr is None
        betas: the decay rates of AdamW's moments
        use_muon: True for Muon and False for AdamW; None goes by each parameter's shape
        batch_dims: how many leading dimensions count matrices, as in a stack of experts
        split: blocks of rows that each step as a matrix: a number of equal ones, or their sizes
        ns_dtype: the dtype of the rounds: "bfloat16", "float16", or "float32" for at least that
        ns_gram: use the Gram form, which is quicker for long matrices; not in bfloat16
    """
    beta1, beta2 = betas
    check_adam_arguments(lr, beta1, beta2, eps, weight_decay)
    check_newton_schulz(ns_coefficients, ns_steps, ns_dtype, ns_gram)
    assert 0 <= momentum < 1
    assert safety_factor > 0
    assert adjust_lr_fn in (None, "original", "match_rms_adamw", "rms_to_rms")
    assert fallback_lr_scale >= 0
    assert adamw_lr is None or lr > 0, "adamw_lr follows lr, which must then start above 0"

    share = adamw_share(adamw_lr, base_lr)
    if takes_muon(p, use_muon, batch_dims):
        b = b + (1 - momentum) * (g - b)
        direction = g + momentum * (b - g) if nesterov else b
        X, heights, tall = as_blocks(direction, p, batch_dims, split)
        X = newton_schulz(X, tall, ns_coefficients, ns_steps, eps, ns_dtype, ns_gram, safety_factor)
        _, rows, columns = layout(p, batch_dims)
        gain = 1
        if adjust_lr_fn is not None and nesting(split) == 1:
            X = shape_factor(adjust_lr_fn, heights, columns) * X
        elif adjust_lr_fn is not None:  # One number for all blocks leaves X in its dtype.
            gain = shape_factor(adjust_lr_fn, mean_height(rows, split), columns)
        update, rate = gain * joined(X, p, split), lr
    else:
        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g**2
        ahead = beta1 * m + (1 - beta1) * g if nesterov else m
        update = ahead / (1 - beta1**t) / (sqrt(v / (1 - beta2**t)) + eps)
        rate = lr * (fallback_lr_scale if adamw_lr is None else share)
    p = (1 - rate * weight_decay) * p - rate * update
