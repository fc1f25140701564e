from sympy import Max

from optgen import State, optimizer


@optimizer(
    paper="Polyak and Juditsky, Acceleration of Stochastic Approximation by Averaging, 1992",
    follows="torch.optim.ASGD",
    keywords="foreach maximize differentiable capturable",
)
def ASGD(
    p, g, t,
    ax=State("ax", exact=True),
    mu=State("mu", init=1, shape="scalar", dtype="default"),
    eta=State("eta", init=lambda lr: lr, shape="scalar", dtype="default"),
    *, lr=1e-2, lambd=1e-4, alpha=0.75, t0=1e6, weight_decay=0,
):
    """SGD with a falling rate, which keeps the average of its weights from step t0 on.

    Args:
        lr: the first learning rate
        lambd: how fast the rate falls; it also shrinks the weights
        alpha: the power with which the rate falls
        t0: the step after which averaging starts
        weight_decay: adds this multiple of the weights to the gradient
    """
    assert lr >= 0, f"Invalid learning rate: {lr}"
    assert weight_decay >= 0, f"Invalid weight_decay value: {weight_decay}"

    if weight_decay != 0:
        g = g + weight_decay * p
    update = g
    p = (1 - lambd * eta) * p - eta * update
    ax = p if mu == 1 else ax + mu * (p - ax)
    eta = lr / (1 + lambd * lr * t) ** alpha
    mu = 1 / Max(1, t - t0)
