from sympy import Max, Min

from optgen import Input, Peer, State, first, given, optimizer


@optimizer(
    paper="Liu et al., Sophia: A Scalable Stochastic Second-order Optimizer for Language Model Pre-training, arXiv:2305.14342",
    follows="pytorch_optimizer.SophiaH",
    peer=Peer(in_group={"step": "step"}, names={"rho": "p"}, unused=("hessian",)),
    keywords="* eps maximize foreach",
    complex=False,
)
def SophiaH(
    p, g, t,
    estimate=Input("hessian"), m=State("momentum"), h=State("hessian_moment"),
    *, lr=6e-2, betas=(0.96, 0.99), weight_decay=0.0, weight_decouple=True, fixed_decay=False,
    rho=1e-2, eps=1e-12,
):
    """Momentum over the Hessian's averaged diagonal, clipped in each element.

    Pass `step` a `hessian`, as from `hessian_diagonal`, at first and then every few steps.

    Args:
        betas: the decay rates of the momentum and of the Hessian's average
        weight_decouple: apply the decay to the weights, not through the gradient
        fixed_decay: do not scale a decoupled decay by lr
        rho: the largest size of an element of the update
        eps: the least curvature that is divided by
    """
    beta1, beta2 = betas
    assert lr >= 0
    assert 0 <= beta1 < 1 and 0 <= beta2 < 1
    assert weight_decay >= 0
    assert rho >= 0
    assert eps > 0

    if weight_decay != 0:
        if weight_decouple:
            p = (1 - (1 if fixed_decay else lr) * weight_decay) * p
        else:
            g = g + weight_decay * p
    m = beta1 * m + (1 - beta1) * g
    # A loop that never passes one gets an error, where it would get sign descent.
    if given(estimate) or first(h):
        h = beta2 * h + (1 - beta2) * estimate
    update = Max(-rho, Min(m / Max(h, eps), rho))
    p = p - lr * update
