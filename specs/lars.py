from optgen import State, first, norm, optimizer


@optimizer(
    paper="You et al., Large Batch Training of Convolutional Networks, arXiv:1708.03888",
    follows="timm.optim.Lars",
    step=None,
    unpatchable={"weight_decay": "its weight decay also turns the trust ratio on"},
)
def Lars(
    p, g, t,
    b=State("momentum_buffer"),
    *, lr=1.0, momentum=0, dampening=0, weight_decay=0, nesterov=False,
    trust_coeff=1e-3, eps=1e-8, trust_clip=False, always_adapt=False,
):
    """SGD, with each parameter's gradient scaled to that parameter's norm.

    Args:
        dampening: the share of each later gradient kept out of the momentum
        weight_decay: the strength of the decay; it also turns the trust ratio on
        nesterov: step along the gradient plus momentum times the buffer
        trust_coeff: multiplies the trust ratio
        eps: added to the trust ratio's denominator
        trust_clip: divide the trust ratio by lr, and cap it at 1
        always_adapt: apply the trust ratio even without weight decay
    """
    assert lr >= 0
    assert momentum >= 0
    assert weight_decay >= 0
    assert trust_coeff >= 0
    assert eps >= 0
    assert not nesterov or (momentum > 0 and dampening == 0), (
        "Nesterov momentum requires a momentum and zero dampening"
    )

    if weight_decay != 0 or always_adapt:
        p_norm, g_norm = norm(p), norm(g)
        ratio = trust_coeff * p_norm / (g_norm + weight_decay * p_norm + eps)
        trust = ratio if p_norm > 0 and g_norm > 0 else 1
        if trust_clip:
            trust = trust / lr if trust < lr else 1
        g = trust * (g + weight_decay * p)
    if momentum != 0:
        b = g if first(b) else momentum * b + (1 - dampening) * g
        update = g + momentum * b if nesterov else b
    else:
        update = g
    p = p - lr * update
