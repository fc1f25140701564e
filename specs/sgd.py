from optgen import State, first, optimizer


@optimizer(
    paper="Sutskever et al., On the importance of initialization and momentum in deep learning, ICML 2013",
    follows="torch.optim.SGD",
    keywords="* maximize foreach differentiable fused",
    step=None,
    sparse="also",
)
def SGD(
    p, g, t,
    b=State("momentum_buffer", argument="momentum_buffer_list"),
    *, lr=1e-3, momentum=0, dampening=0, weight_decay=0, nesterov=False,
):
    """Stochastic gradient descent, with optional momentum.

    Args:
        dampening: the share of each later gradient kept out of the momentum
        weight_decay: adds this multiple of the weights to the gradient
        nesterov: step along the gradient plus momentum times the buffer
    """
    assert lr >= 0, f"Invalid learning rate: {lr}"
    assert momentum >= 0, f"Invalid momentum value: {momentum}"
    assert weight_decay >= 0, f"Invalid weight_decay value: {weight_decay}"
    assert not nesterov or (momentum > 0 and dampening == 0), (
        "Nesterov momentum requires a momentum and zero dampening"
    )

    if weight_decay != 0:
        g = g + weight_decay * p
    if momentum != 0:
        b = g if first(b) else momentum * b + (1 - dampening) * g
        update = g + momentum * b if nesterov else b
    else:
        update = g
    p = p - lr * update
