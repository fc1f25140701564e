from sympy import sqrt

from optgen import Peer, State, optimizer
from optgen.specs.adam import check_adam_arguments
from optgen.specs.radam import rectification


@optimizer(
    paper="Liu et al., On the Variance of the Adaptive Learning Rate and Beyond, arXiv:1908.03265",
    follows="dassl.optim.radam.PlainRAdam",
    peer=Peer(outside=("degenerated_to_sgd",)),
    keywords="",
)
def PlainRAdam(
    p, g, t,
    m=State("exp_avg", dtype="float32"), v=State("exp_avg_sq", dtype="float32"),
    *, lr=1e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=0, degenerated_to_sgd=True,
):
    """RAdam as Dassl has it: decoupled decay, float32 moments, and a choice to wait.

    Args:
        weight_decay: each step shrinks the weights by lr times this
        degenerated_to_sgd: step by momentum alone until rectifying can start
    """
    beta1, beta2 = betas
    check_adam_arguments(lr, beta1, beta2, eps, weight_decay)

    m = beta1 * m + (1 - beta1) * g
    v = beta2 * v + (1 - beta2) * g**2
    n, r = rectification(beta2, t)
    if n >= 5:
        update = r / (1 - beta1**t) * m / (sqrt(v) + eps)
    else:
        update = m / (1 - beta1**t)
    if n >= 5 or degenerated_to_sgd:
        if weight_decay != 0:
            p = (1 - lr * weight_decay) * p
        p = p - lr * update
