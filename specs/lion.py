from sympy import sign

from optgen import State, optimizer


@optimizer(
    paper="Chen et al., Symbolic Discovery of Optimization Algorithms, arXiv:2302.06675",
    follows="lion_pytorch.Lion",
    step=None,
)
def Lion(
    p, g, t,
    m=State("exp_avg"),
    *, lr=1e-4, betas=(0.9, 0.99), weight_decay=0.0,
):
    """The sign of a blend of the gradient and its momentum.

    Args:
        betas: the momentum's share in the blend, and its decay rate
        weight_decay: each step shrinks the weights by lr times this
    """
    beta1, beta2 = betas
    assert lr >= 0
    assert 0 <= beta1 <= 1 and 0 <= beta2 <= 1
    assert weight_decay >= 0

    if weight_decay != 0:
        p = (1 - lr * weight_decay) * p
    update = sign(beta1 * m + (1 - beta1) * g)
    p = p - lr * update
    m = beta2 * m + (1 - beta2) * g
