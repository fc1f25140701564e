from sympy import sqrt

from optgen import State, optimizer
from optgen.specs.adam import check_adam_arguments


def rectification(beta2, t):
    """The length of the plain average that `v` amounts to, and the factor for m / sqrt(v)."""
    top = 2 / (1 - beta2) - 1
    n = top - 2 * t * beta2**t / (1 - beta2**t)
    return n, sqrt((1 - beta2**t) * (n - 4) / (top - 4) * (n - 2) / n * top / (top - 2))


@optimizer(
    paper="Liu et al., On the Variance of the Adaptive Learning Rate and Beyond, arXiv:1908.03265",
    follows="torch.optim.RAdam",
    keywords="* foreach maximize capturable differentiable",
)
def RAdam(
    p, g, t,
    m=State("exp_avg"), v=State("exp_avg_sq"),
    *, lr=1e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=0, decoupled_weight_decay=False,
):
    """Adam that is plain momentum until its second moment can be trusted.

    Args:
        decoupled_weight_decay: apply the decay to the weights, not through the gradient
    """
    beta1, beta2 = betas
    check_adam_arguments(lr, beta1, beta2, eps, weight_decay)

    if weight_decay != 0:
        if decoupled_weight_decay:
            p = (1 - lr * weight_decay) * p
        else:
            g = g + weight_decay * p
    m = beta1 * m + (1 - beta1) * g
    v = beta2 * v + (1 - beta2) * g**2
    n, r = rectification(beta2, t)
    if n > 5:
        update = r / (1 - beta1**t) * m / (sqrt(v) + eps)
    else:
        update = m / (1 - beta1**t)
    p = p - lr * update
