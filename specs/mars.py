from sympy import Max, sign, sqrt

from optgen import Peer, State, first, ndim, norm, optimizer


@optimizer(
    paper="Yuan et al., MARS: Unleashing the Power of Variance Reduction, arXiv:2411.10438",
    follows="timm.optim.Mars",
    peer=Peer(only={"caution": False}),
    step="int",
)
def Mars(
    p, g, t,
    m=State("exp_avg"), last=State("last_grad"), v=State("exp_avg_sq"),
    *, lr=3e-3, betas=(0.9, 0.99), eps=1e-8, weight_decay=0.0, gamma=0.025,
    mars_type="adamw", optimize_1d=False, lr_1d_factor=1.0, betas_1d=None,
):
    """AdamW or Lion on a gradient corrected by its last change; AdamW for vectors.

    Args:
        weight_decay: each step shrinks the weights by its step size times this
        gamma: the strength of the correction
        mars_type: "adamw" or "lion": the rule for a corrected gradient
        optimize_1d: correct the gradients of vectors too
        lr_1d_factor: multiplies lr for uncorrected vectors
        betas_1d: betas for uncorrected vectors, or None for the same
    """
    beta1, beta2 = betas
    assert lr >= 0
    assert 0 <= beta1 < 1 and 0 <= beta2 < 1
    assert eps >= 0
    assert weight_decay >= 0
    assert mars_type in ("adamw", "lion")
    assert lr_1d_factor >= 0
    assert betas_1d is None or (0 <= betas_1d[0] < 1 and 0 <= betas_1d[1] < 1)

    corrects = optimize_1d or ndim(p) > 1
    if corrects:
        c = g if first(last) else g + gamma * beta1 / (1 - beta1) * (g - last)
        c = c * (1 / Max(1, norm(c)))
        step_size = lr
    else:
        c = g
        step_size = lr * lr_1d_factor
        if betas_1d is not None:
            beta1, beta2 = betas_1d
    last = g
    if weight_decay != 0:
        p = (1 - step_size * weight_decay) * p
    m = beta1 * m + (1 - beta1) * c
    if corrects and mars_type == "lion":
        update = sign(m)
    else:
        v = beta2 * v + (1 - beta2) * c**2
        update = m / (1 - beta1**t) / (sqrt(v / (1 - beta2**t)) + eps)
    p = p - step_size * update
