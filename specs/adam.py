from sympy import Max, sqrt

from optgen import State, is_tensor, optimizer, option


def check_adam_arguments(lr, beta1, beta2, eps, weight_decay):
    """The ranges that Adam and its relatives share, in torch's words."""
    assert lr >= 0, f"Invalid learning rate: {lr}"
    assert eps >= 0, f"Invalid epsilon value: {eps}"
    assert 0 <= beta1 < 1, f"Invalid beta parameter at index 0: {beta1}"
    assert 0 <= beta2 < 1, f"Invalid beta parameter at index 1: {beta2}"
    assert weight_decay >= 0, f"Invalid weight_decay value: {weight_decay}"


def check_tensor_arguments(lr, beta1, beta2):
    """What torch's Adam and AdamW refuse, so that a script means the same to both."""
    needs_floats = option("foreach") and not option("capturable")
    assert not (needs_floats and is_tensor(lr)), (
        "lr as a Tensor is not supported for capturable=False and foreach=True"
    )
    assert is_tensor(beta2) if is_tensor(beta1) else not is_tensor(beta2), (
        "betas must be either both floats or both Tensors"
    )
    assert not (needs_floats and is_tensor(beta1)), (
        "betas[0] as a Tensor is not supported for capturable=False and foreach=True"
    )


@optimizer(
    paper="Kingma and Ba, Adam: A Method for Stochastic Optimization, arXiv:1412.6980",
    follows="torch.optim.Adam",
    keywords="* foreach maximize capturable differentiable fused decoupled_weight_decay",
)
def Adam(
    p, g, t,
    m=State("exp_avg"), v=State("exp_avg_sq"), v_max=State("max_exp_avg_sq"),
    *, lr=1e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=0, amsgrad=False,
    decoupled_weight_decay=False,
):
    """The gradient's running mean, over the root of its running mean square.

    Args:
        amsgrad: divide by the largest second moment so far
        decoupled_weight_decay: apply the decay to the weights, not through the gradient
    """
    beta1, beta2 = betas
    check_adam_arguments(lr, beta1, beta2, eps, weight_decay)
    check_tensor_arguments(lr, beta1, beta2)

    if weight_decay != 0:
        if decoupled_weight_decay:
            p = (1 - lr * weight_decay) * p
        else:
            g = g + weight_decay * p
    m = beta1 * m + (1 - beta1) * g
    v = beta2 * v + (1 - beta2) * g**2
    if amsgrad:
        v_max = Max(v_max, v)
    v_hat = (v_max if amsgrad else v) / (1 - beta2**t)
    update = m / (1 - beta1**t) / (sqrt(v_hat) + eps)
    p = p - lr * update
