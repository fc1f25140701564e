from optgen import Peer, State, optimizer
from optgen.specs.adamp import projected


@optimizer(
    paper="Heo et al., AdamP: Slowing Down the Slowdown for Momentum Optimizers on Scale-invariant Weights, arXiv:2006.08217",
    follows="timm.optim.SGDP",
    peer=Peer(only={"caution": False}),
    step=None,
    complex=False,
)
def SGDP(
    p, g, t,
    b=State("momentum"),
    *, lr, momentum=0, dampening=0, weight_decay=0, nesterov=False, eps=1e-8, delta=0.1,
    wd_ratio=0.1,
):
    """SGD that does not step along weights whose scale has no effect on the loss.

    Args:
        dampening: the share of each gradient kept out of the momentum
        weight_decay: each step shrinks the weights by lr times this, over 1 - momentum
        nesterov: step along the gradient plus momentum times the buffer
        eps: the least norm in the projection
        delta: n weights are scale-invariant below a cosine of delta / sqrt(n) with the gradient
        wd_ratio: multiplies the decay of scale-invariant weights
    """
    assert lr >= 0
    assert 0 <= momentum < 1
    assert weight_decay >= 0
    assert eps >= 0
    assert delta >= 0
    assert wd_ratio >= 0

    b = momentum * b + (1 - dampening) * g
    update, invariant = projected(g + momentum * b if nesterov else b, p, g, delta, eps)
    if weight_decay != 0:
        p = (1 - lr * weight_decay / (1 - momentum) * (wd_ratio if invariant else 1)) * p
    p = p - lr * update
