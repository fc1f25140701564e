from sympy import Max, Min, sqrt

from optgen import Peer, State, norm, optimizer


@optimizer(
    paper="You et al., Large Batch Optimization for Deep Learning, arXiv:1904.00962",
    follows="timm.optim.Lamb",
    peer=Peer(in_group={"step": "step"}, only={"caution": False, "corrected_weight_decay": False}),
    unpatchable={
        "weight_decay": "its weight decay also turns the trust ratio on",
        "clip_global_norm": "it clips by a `max_grad_norm` of its own",
    },
)
def Lamb(
    p, g, t,
    m=State("exp_avg"), v=State("exp_avg_sq"),
    *, lr=1e-3, bias_correction=True, betas=(0.9, 0.999), eps=1e-6, weight_decay=0.01,
    grad_averaging=True, max_grad_norm=1.0, trust_clip=False, always_adapt=False,
    decoupled_decay=False,
):
    """Adam, with each parameter's update scaled to that parameter's norm.

    Args:
        bias_correction: correct both moments for their start at zero
        weight_decay: the strength of the decay; it also turns the trust ratio on
        grad_averaging: weight the gradient by 1 - beta1 in the momentum, not by 1
        max_grad_norm: clips the norm of all gradients together, unless None
        trust_clip: cap the trust ratio at 1
        always_adapt: apply the trust ratio even without weight decay
        decoupled_decay: apply the decay to the weights, not through the update
    """
    beta1, beta2 = betas
    assert lr >= 0
    assert 0 <= beta1 < 1 and 0 <= beta2 < 1
    assert eps >= 0
    assert weight_decay >= 0
    assert max_grad_norm is None or max_grad_norm > 0

    if max_grad_norm is not None:
        g = g * (1 / Max(1, norm(g, over="optimizer") / max_grad_norm))
    m = beta1 * m + (1 - beta1 if grad_averaging else 1) * g
    v = beta2 * v + (1 - beta2) * g**2
    m_hat = m / (1 - beta1**t if bias_correction else 1)
    v_hat = v / (1 - beta2**t if bias_correction else 1)
    update = m_hat / (sqrt(v_hat) + eps)
    if weight_decay != 0:
        if decoupled_decay:
            p = (1 - lr * weight_decay) * p
        else:
            update = update + weight_decay * p
    if weight_decay != 0 or always_adapt:
        p_norm, update_norm = norm(p), norm(update)
        trust = p_norm / update_norm if p_norm > 0 and update_norm > 0 else 1
        update = (Min(trust, 1) if trust_clip else trust) * update
    p = p - lr * update
