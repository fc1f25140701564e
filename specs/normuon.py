from sympy import sqrt

from optgen import (
    Peer,
    Shared,
    State,
    bands,
    cast,
    norm,
    optimizer,
    reshape,
    sum,
    unbands,
)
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


def one_for_each_row(p, batch_dims):
    count, rows, _ = layout(p, batch_dims)
    return count * rows, 1


@optimizer(
    paper="Li et al., NorMuon: Making Muon more efficient and scalable, arXiv:2510.05491",
    follows="pytorch_optimizer.NorMuon",
    peer=Peer(in_group={"step": "step"}, only={"use_muon": True}),
    keywords="maximize * use_muon batch_dims split ns_dtype ns_gram",
    complex=False,
    blockwise=("batch_dims", "split"),
    group_aliases=({"use_muon": False}, ADAMW_KEYS | {"eps": "adamw_eps"}),
)
def NorMuon(
    p, g, t,
    b=State("momentum_buffer", exact=True),  # int8's noise would double a low-rank step.
    r=State("second_momentum_buffer", shape=one_for_each_row, dtype="float32", exact=True),
    m=State("exp_avg"), v=State("exp_avg_sq"),
    base_lr=Shared("base_lr", lambda lr: lr),
    *, lr=0.02, momentum=0.95, beta2=0.95, weight_decay=0.0, weight_decouple=True, nesterov=True,
    ns_steps=5, ns_coeffs="original", update_scale="preserve_norm", use_adjusted_lr=False,
    adamw_lr=3e-4, adamw_betas=(0.9, 0.95), adamw_wd=0.0, adamw_eps=1e-10, eps=1e-10,
    use_muon=None, batch_dims=0, split=None, ns_dtype="bfloat16", ns_gram=False,
):
    """Muon with each row divided by its running root mean square, and AdamW for the rest.

    Args:
        momentum: the decay rate of Muon's momentum
        beta2: the decay rate of the rows' mean squares
        weight_decay: the strength of the weight decay in Muon's part
        weight_decouple: apply the decay to the weights, not through the gradient
        nesterov: blend the gradient with Muon's momentum once more
        ns_steps: the number of Newton-Schulz rounds
        ns_coeffs: (a, b, c), a table with such a row for each round, or "original",
            "quintic", "polar_express" or "polar_express_safer"
        update_scale: "preserve_norm" for the size of Muon's step, or "match_rms" for a
            root mean square of 0.2
        use_adjusted_lr: with "preserve_norm", match the size of AdamW's step
        adamw_lr: AdamW's learning rate while lr is the constructor's; it follows lr from
            there. None is lr itself
        adamw_betas: the decay rates of AdamW's moments
        adamw_wd: the strength of the weight decay in AdamW's part
        adamw_eps: added to AdamW's denominator
        eps: added to the denominators of Muon's part
        use_muon: True for Muon and False for AdamW; None goes by each parameter's shape
        batch_dims: how many leading dimensions count matrices, as in a stack of experts
        split: blocks of rows that each step as a matrix: a number of equal ones, or their sizes
        ns_dtype: the dtype of the rounds: "bfloat16", "float16", or "float32" for at least that
        ns_gram: use the Gram form, which is quicker for long matrices; not in bfloat16
    """
    check_newton_schulz(ns_coeffs, ns_steps, ns_dtype, ns_gram)
    assert lr >= 0
    assert 0 <= momentum < 1 and 0 <= beta2 < 1
    assert 0 <= adamw_betas[0] < 1 and 0 <= adamw_betas[1] < 1
    assert weight_decay >= 0 and adamw_wd >= 0
    assert eps >= 0 and adamw_eps >= 0
    assert update_scale in ("preserve_norm", "match_rms")

    share = adamw_share(adamw_lr, base_lr)
    muon = takes_muon(p, use_muon, batch_dims)
    rate, decay = lr if muon else lr * share, weight_decay if muon else adamw_wd
    if not weight_decouple:
        g = g + decay * p
    if muon:
        b = b + (1 - momentum) * (g - b)
        direction = g + momentum * (b - g) if nesterov else b
        X, heights, tall = as_blocks(direction, p, batch_dims, split)
        X = newton_schulz(X, tall, ns_coeffs, ns_steps, dtype=ns_dtype, gram=ns_gram)
        # Both norms follow from the rows' sums of squares, so X is scaled only once.
        count, rows, columns = layout(p, batch_dims)
        X = X if ns_dtype == "float32" else cast(X, "float32")
        squares = norm(X, dim=-1) ** 2
        r = beta2 * r + (1 - beta2) / columns * reshape(unbands(squares, split), (count * rows, 1))
        gain = bands(reshape(1 / (sqrt(r) + eps), (count, rows, 1)), split)
        if update_scale == "match_rms":
            wanted = 0.2 * sqrt(heights * columns)
        else:
            rule = "match_rms_adamw" if use_adjusted_lr else "original"
            wanted = shape_factor(rule, heights, columns) * sqrt(sum(squares, dim=-2))
        gain = gain * wanted / (sqrt(sum(squares * gain**2, dim=-2)) + eps)
        update = joined(gain * X, p, split)
    else:
        update, m, v = adam_direction(g, m, v, t, adamw_betas, adamw_eps)
    if weight_decouple:
        p = (1 - rate * decay) * p
    p = p - rate * update
