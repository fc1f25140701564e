from sympy import sqrt

from optgen import State, optimizer


@optimizer(
    paper="Zeiler, ADADELTA: An Adaptive Learning Rate Method, arXiv:1212.5701",
    follows="torch.optim.Adadelta",
    keywords="foreach * capturable maximize differentiable",
)
def Adadelta(
    p, g, t,
    v=State("square_avg"), u=State("acc_delta"),
    *, lr=1.0, rho=0.9, eps=1e-6, weight_decay=0,
):
    """The gradient, scaled by the size of past updates over that of past gradients.

    Args:
        rho: the decay rate of both mean squares
        eps: added to both mean squares, under the root
        weight_decay: adds this multiple of the weights to the gradient
    """
    assert lr >= 0, f"Invalid learning rate: {lr}"
    assert 0 <= rho <= 1, f"Invalid rho value: {rho}"
    assert eps >= 0, f"Invalid epsilon value: {eps}"
    assert weight_decay >= 0, f"Invalid weight_decay value: {weight_decay}"

    if weight_decay != 0:
        g = g + weight_decay * p
    v = rho * v + (1 - rho) * g**2
    delta = sqrt((u + eps) / (v + eps)) * g
    u = rho * u + (1 - rho) * delta**2
    update = delta
    p = p - lr * update
