from sympy import Max, sqrt

from optgen import State, is_tensor, optimizer, option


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
    """Adam with decoupled weight decay."""
    beta1, beta2 = betas
    assert lr >= 0, f"Invalid learning rate: {lr}"
    assert eps >= 0, f"Invalid epsilon value: {eps}"
    assert 0 <= beta1 < 1, f"Invalid beta parameter at index 0: {beta1}"
    assert 0 <= beta2 < 1, f"Invalid beta parameter at index 1: {beta2}"
    assert weight_decay >= 0, f"Invalid weight_decay value: {weight_decay}"
    assert option("capturable") or not (option("foreach") and is_tensor(lr)), (
        "lr as a Tensor is not supported for capturable=False and foreach=True"
    )
    assert is_tensor(beta2) if is_tensor(beta1) else not is_tensor(beta2), (
        "betas must be either both floats or both Tensors"
    )
    assert option("capturable") or not (option("foreach") and is_tensor(beta1)), (
        "betas[0] as a Tensor is not supported for capturable=False and foreach=True"
    )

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
