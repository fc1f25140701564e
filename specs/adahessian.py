from sympy import Abs, sqrt

from optgen import Input, Peer, State, mean, ndim, optimizer
from optgen.specs.adam import check_adam_arguments


@optimizer(
    paper="Yao et al., ADAHESSIAN: An Adaptive Second Order Optimizer for Machine Learning, arXiv:2006.00719",
    follows="timm.optim.Adahessian",
    peer=Peer(unused=("hessian step",), outside=("avg_conv_kernel",)),
    keywords="* avg_conv_kernel maximize",
    step="int",
    complex=False,
)
def Adahessian(
    p, g, t,
    h=Input("hessian"), m=State("exp_avg"), v=State("exp_hessian_diag_sq"),
    *, lr=0.1, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.0, hessian_power=1.0,
    avg_conv_kernel=False,
):
    """AdamW with the Hessian's diagonal in its second moment, in place of the gradient.

    Pass every `step` a `hessian`, as from `hessian_diagonal`.

    Args:
        weight_decay: each step shrinks the weights by lr times this
        hessian_power: the power of the curvature that is divided by
        avg_conv_kernel: average the curvature's size over each kernel of a 2-d convolution
    """
    beta1, beta2 = betas
    check_adam_arguments(lr, beta1, beta2, eps, weight_decay)
    assert 0 <= hessian_power <= 1

    if weight_decay != 0:
        p = (1 - lr * weight_decay) * p
    curvature = mean(Abs(h), dim=(2, 3)) if avg_conv_kernel and ndim(p) == 4 else h
    m = beta1 * m + (1 - beta1) * g
    v = beta2 * v + (1 - beta2) * curvature**2
    root = sqrt(v / (1 - beta2**t))
    update = m / (1 - beta1**t) / ((root if hessian_power == 1 else root**hessian_power) + eps)
    p = p - lr * update
