from sympy import Max, sqrt

from optgen import State, optimizer
from optgen.specs.adam import check_adam_arguments, check_tensor_arguments


@optimizer(
    paper="Loshchilov and Hutter, Decoupled Weight Decay Regularization, arXiv:1711.05101",
    follows="torch.optim.AdamW",
    keywords="* maximize foreach capturable differentiable fused",
    group_constants={"decoupled_weight_decay": True},
)
def AdamW(
    p, g, t,
    m=State("exp_avg"), v=State("exp_avg_sq"), v_max=State("max_exp_avg_sq"),
    *, lr=1e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=1e-2, amsgrad=False,
):
    """Adam with decoupled weight decay.

    Args:
        betas: the decay rates of the first and second moments
        weight_decay: each step shrinks the weights by lr times this
        amsgrad: divide by the largest second moment so far
    """
    beta1, beta2 = betas
    check_adam_arguments(lr, beta1, beta2, eps, weight_decay)
    check_tensor_arguments(lr, beta1, beta2)

    if weight_decay != 0:
        p = (1 - lr * weight_decay) * p
    m = beta1 * m + (1 - beta1) * g
    v = beta2 * v + (1 - beta2) * g**2
    m_hat = m / (1 - beta1**t)
    if amsgrad:
        v_max = Max(v_max, v)
        v_hat = v_max / (1 - beta2**t)
    else:
        v_hat = v / (1 - beta2**t)
    update = m_hat / (sqrt(v_hat) + eps)
    p = p - lr * update
