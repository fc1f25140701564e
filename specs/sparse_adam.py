from sympy import sqrt

from optgen import State, optimizer
from optgen.specs.adam import check_adam_arguments


@optimizer(
    paper="Kingma and Ba, Adam: A Method for Stochastic Optimization, arXiv:1412.6980",
    follows="torch.optim.SparseAdam",
    keywords="maximize",
    step="int",
    sparse="only",
    complex=False,
    unpatchable={"p": "it sees only the rows that a gradient touches, and not the whole weights"},
)
def SparseAdam(
    p, g, t,
    m=State("exp_avg"), v=State("exp_avg_sq"),
    *, lr=1e-3, betas=(0.9, 0.999), eps=1e-8,
):
    """Adam on just the elements that a sparse gradient holds."""
    beta1, beta2 = betas
    assert lr > 0, f"Invalid learning rate: {lr}"
    assert eps > 0, f"Invalid epsilon value: {eps}"
    check_adam_arguments(lr, beta1, beta2, eps, 0)

    m = beta1 * m + (1 - beta1) * g
    v = beta2 * v + (1 - beta2) * g**2
    update = sqrt(1 - beta2**t) / (1 - beta1**t) * m / (sqrt(v) + eps)
    p = p - lr * update
