from sympy import sign

from optgen import State, optimizer


@optimizer(
    paper="Bernstein et al., signSGD: Compressed Optimisation for Non-Convex Problems, arXiv:1802.04434",
    follows="pytorch_optimizer.SignSGD",
    keywords="foreach maximize",
    step=None,
    complex=False,
)
def Signum(
    p, g, t,
    m=State("momentum_buffer"),
    *, lr=1e-3, momentum=0.9, weight_decay=0.0, weight_decouple=True,
):
    """Steps by the sign of the averaged gradient. Without momentum it is signSGD.

    Args:
        weight_decouple: apply the decay to the weights, not through the gradient
    """
    assert lr >= 0
    assert 0 <= momentum < 1
    assert weight_decay >= 0

    if weight_decay != 0:
        if weight_decouple:
            p = (1 - lr * weight_decay) * p
        else:
            g = g + weight_decay * p
    if momentum != 0:
        m = momentum * m + (1 - momentum) * g
    update = sign(m if momentum != 0 else g)
    p = p - lr * update
