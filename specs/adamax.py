from sympy import Abs, Max

from optgen import State, optimizer
from optgen.specs.adam import check_adam_arguments


@optimizer(
    paper="Kingma and Ba, Adam: A Method for Stochastic Optimization, arXiv:1412.6980",
    follows="torch.optim.Adamax",
    keywords="foreach * maximize differentiable capturable",
)
def Adamax(
    p, g, t,
    m=State("exp_avg"), u=State("exp_inf"),
    *, lr=2e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=0,
):
    """Adam with a decaying maximum in place of the root mean square.

    Args:
        betas: the decay rates of the momentum and of the maximum
        eps: added to the gradient's size, inside the maximum
        weight_decay: adds this multiple of the weights to the gradient
    """
    beta1, beta2 = betas
    check_adam_arguments(lr, beta1, beta2, eps, weight_decay)

    if weight_decay != 0:
        g = g + weight_decay * p
    m = beta1 * m + (1 - beta1) * g
    u = Max(beta2 * u, Abs(g) + eps)
    update = m / (1 - beta1**t) / u
    p = p - lr * update
