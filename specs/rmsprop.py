from sympy import sqrt

from optgen import State, optimizer


def check_rmsprop_arguments(lr, alpha, eps, weight_decay, momentum):
    assert lr >= 0, f"Invalid learning rate: {lr}"
    assert eps >= 0, f"Invalid epsilon value: {eps}"
    assert momentum >= 0, f"Invalid momentum value: {momentum}"
    assert weight_decay >= 0, f"Invalid weight_decay value: {weight_decay}"
    assert alpha >= 0, f"Invalid alpha value: {alpha}"


@optimizer(
    paper="Tieleman and Hinton, Neural Networks for Machine Learning, lecture 6.5, 2012",
    follows="torch.optim.RMSprop",
    keywords="capturable foreach maximize differentiable",
)
def RMSprop(
    p, g, t,
    v=State("square_avg"), a=State("grad_avg"),
    b=State("momentum_buffer", argument="momentum_buffer_list"),
    *, lr=1e-2, alpha=0.99, eps=1e-8, weight_decay=0, momentum=0, centered=False,
):
    """The gradient, over the root of its running mean square.

    Args:
        alpha: the decay rate of the running averages
        eps: added to the denominator
        weight_decay: adds this multiple of the weights to the gradient
        centered: use the variance in place of the mean square
    """
    check_rmsprop_arguments(lr, alpha, eps, weight_decay, momentum)

    if weight_decay != 0:
        g = g + weight_decay * p
    v = alpha * v + (1 - alpha) * g**2
    if centered:
        a = alpha * a + (1 - alpha) * g
        d = sqrt(v - a**2) + eps
    else:
        d = sqrt(v) + eps
    if momentum > 0:
        b = momentum * b + g / d
        update = b
    else:
        update = g / d
    p = p - lr * update
