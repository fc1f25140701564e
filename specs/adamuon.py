from sympy import Min, sqrt

from optgen import Peer, Shared, State, norm, optimizer
from optgen.specs.muon_blocks import (
    ADAMW_KEYS,
    adam_direction,
    adamw_share,
    as_blocks,
    joined,
    layout,
    shape_factor,
    takes_muon,
)
from optgen.specs.orthogonalization import check_newton_schulz, newton_schulz


def muon_norm(use_adjusted_lr, rows, columns):
    """The norm of Muon's step, were its singular values exactly 1."""
    rule = "match_rms_adamw" if use_adjusted_lr else "original"
    return shape_factor(rule, rows, columns) * sqrt(Min(rows, columns))


@optimizer(
    paper="Si et al., AdaMuon: Adaptive Muon Optimizer, arXiv:2507.11005",
    follows="pytorch_optimizer.AdaMuon",
    peer=Peer(in_group={"step": "step"}, flat=("v",), only={"use_muon": True}),
    keywords="maximize * use_muon batch_dims split ns_dtype ns_gram",
    complex=False,
    blockwise=("batch_dims", "split"),
    group_aliases=({"use_muon": False}, ADAMW_KEYS),
)
def AdaMuon(
    p, g, t,
    b=State("m"), s=State("v"), m=State("exp_avg"), v=State("exp_avg_sq"),
    base_lr=Shared("base_lr", lambda lr: lr),
    *, lr=0.02, betas=(0.9, 0.95), weight_decay=0.0, weight_decouple=True,
    ns_steps=5, ns_coeffs="original", use_adjusted_lr=True,
    adamw_lr=3e-4, adamw_betas=(0.9, 0.999), adamw_wd=0.0, eps=1e-10,
    use_muon=None, batch_dims=0, split=None, ns_dtype="bfloat16", ns_gram=False,
):
    """Muon with each element divided by its running root mean square, and AdamW for the rest.

    Args:
        betas: the decay rates of Muon's momentum, and of the mean square of its step
        weight_decay: the strength of the weight decay in Muon's part
        weight_decouple: apply the decay to the weights, not through the gradient
        ns_steps: the number of Newton-Schulz rounds
        ns_coeffs: (a, b, c), a table with such a row for each round, or "original",
            "quintic", "polar_express" or "polar_express_safer"
        use_adjusted_lr: give the step a root mean square of 0.2, and not Muon's size
        adamw_lr: AdamW's learning rate while lr is the constructor's; it follows lr from
            there. None is lr itself
        adamw_betas: the decay rates of AdamW's moments
        adamw_wd: the strength of the weight decay in AdamW's part
        eps: added to each denominator
        use_muon: True for Muon and False for AdamW; None goes by each parameter's shape
        batch_dims: how many leading dimensions count matrices, as in a stack of experts
        split: blocks of rows that each step as a matrix: a number of equal ones, or their sizes
        ns_dtype: the dtype of the rounds: "bfloat16", "float16", or "float32" for at least that
        ns_gram: use the Gram form, which is quicker for long matrices; not in bfloat16
    """
    beta1, beta2 = betas
    check_newton_schulz(ns_coeffs, ns_steps, ns_dtype, ns_gram)
    assert lr >= 0
    assert 0 <= beta1 < 1 and 0 <= beta2 < 1
    assert 0 <= adamw_betas[0] < 1 and 0 <= adamw_betas[1] < 1
    assert weight_decay >= 0 and adamw_wd >= 0
    assert eps >= 0

    share = adamw_share(adamw_lr, base_lr)
    muon = takes_muon(p, use_muon, batch_dims)
    rate, decay = lr if muon else lr * share, weight_decay if muon else adamw_wd
    if not weight_decouple:
        g = g + decay * p
    if muon:
        b = b + (1 - beta1) * (g - b)
        X, heights, tall = as_blocks(b, p, batch_dims, split)
        X = newton_schulz(X, tall, ns_coeffs, ns_steps, dtype=ns_dtype, gram=ns_gram)
        orthogonal = joined(X, p, split)
        s = beta2 * s + (1 - beta2) * orthogonal**2
        update = orthogonal / (sqrt(s / (1 - beta2**t)) + eps)
        _, rows, columns = layout(p, batch_dims)
        if batch_dims == 0 and split is None:  # One matrix's norm needs no matrix operation.
            update = muon_norm(use_adjusted_lr, rows, columns) / (norm(update) + eps) * update
        else:
            U, _, _ = as_blocks(update, p, batch_dims, split)
            gain = muon_norm(use_adjusted_lr, heights, columns) / (norm(U, dim=(-1, -2)) + eps)
            update = joined(gain * U, p, split)
    else:
        update, m, v = adam_direction(g, m, v, t, adamw_betas, eps)
    if weight_decouple:
        p = (1 - rate * decay) * p
    p = p - rate * update
