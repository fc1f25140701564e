from sympy import sqrt

from optgen import State, optimizer
from optgen.specs.adam import check_adam_arguments


@optimizer(
    paper="Dozat, Incorporating Nesterov Momentum into Adam, ICLR Workshop 2016",
    follows="torch.optim.NAdam",
    keywords="* foreach maximize capturable differentiable",
)
def NAdam(
    p, g, t,
    m=State("exp_avg"), v=State("exp_avg_sq"),
    mu_product=State("mu_product", init=1, shape="scalar", dtype="default"),
    *, lr=2e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=0, momentum_decay=4e-3,
    decoupled_weight_decay=False,
):
    """Adam with Nesterov momentum, which warms up.

    Args:
        momentum_decay: how fast the momentum warms up
        decoupled_weight_decay: apply the decay to the weights, not through the gradient
    """
    beta1, beta2 = betas
    check_adam_arguments(lr, beta1, beta2, eps, weight_decay)
    assert momentum_decay >= 0, f"Invalid momentum_decay value: {momentum_decay}"

    if weight_decay != 0:
        if decoupled_weight_decay:
            p = (1 - lr * weight_decay) * p
        else:
            g = g + weight_decay * p
    mu = beta1 * (1 - 0.5 * 0.96 ** (t * momentum_decay))
    mu_next = beta1 * (1 - 0.5 * 0.96 ** ((t + 1) * momentum_decay))
    mu_product = mu_product * mu
    m = beta1 * m + (1 - beta1) * g
    v = beta2 * v + (1 - beta2) * g**2
    m_hat = mu_next / (1 - mu_product * mu_next) * m + (1 - mu) / (1 - mu_product) * g
    update = m_hat / (sqrt(v / (1 - beta2**t)) + eps)
    p = p - lr * update
