from sympy import sqrt

from optgen import State, is_sparse, optimizer


@optimizer(
    paper="Duchi et al., Adaptive Subgradient Methods for Online Learning and Stochastic Optimization, JMLR 2011",
    follows="torch.optim.Adagrad",
    keywords="foreach * maximize differentiable fused",
    eager_state=True,
    sparse="also",
)
def Adagrad(
    p, g, t,
    s=State("sum", init=lambda initial_accumulator_value: initial_accumulator_value, argument="state_sums"),
    *, lr=1e-2, lr_decay=0, weight_decay=0, initial_accumulator_value=0, eps=1e-10,
):
    """The gradient, over the root of the sum of all its squares so far.

    Args:
        lr_decay: lr is divided by 1 plus this times the steps so far
        weight_decay: adds this multiple of the weights to the gradient
        initial_accumulator_value: where the sum of squares starts
    """
    assert lr >= 0, f"Invalid learning rate: {lr}"
    assert lr_decay >= 0, f"Invalid lr_decay value: {lr_decay}"
    assert weight_decay >= 0, f"Invalid weight_decay value: {weight_decay}"
    assert initial_accumulator_value >= 0, (
        f"Invalid initial_accumulator_value value: {initial_accumulator_value}"
    )
    assert eps >= 0, f"Invalid epsilon value: {eps}"
    assert weight_decay == 0 or not is_sparse(g), (
        "weight_decay option is not compatible with sparse gradients"
    )

    if weight_decay != 0:
        g = g + weight_decay * p
    s = s + g**2
    update = g / (sqrt(s) + eps)
    p = p - lr / (1 + (t - 1) * lr_decay) * update
