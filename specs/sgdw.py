from optgen import Peer, State, first, optimizer


@optimizer(
    paper="Loshchilov and Hutter, Decoupled Weight Decay Regularization, arXiv:1711.05101",
    follows="timm.optim.SGDW",
    peer=Peer(only={"caution": False, "corrected_weight_decay": False}),
    keywords="* maximize foreach differentiable",
    step=None,
    sparse="also",
)
def SGDW(
    p, g, t,
    b=State("momentum_buffer", argument="momentum_buffer_list"),
    *, lr=1e-3, momentum=0.0, dampening=0.0, weight_decay=0.0, nesterov=False,
):
    """SGD whose weight decay stays out of the momentum.

    Args:
        dampening: the share of each later gradient kept out of the momentum
        weight_decay: each step shrinks the weights by lr times this
        nesterov: step along the gradient plus momentum times the buffer
    """
    assert lr >= 0
    assert momentum >= 0
    assert weight_decay >= 0
    assert not nesterov or (momentum > 0 and dampening == 0), (
        "Nesterov momentum requires a momentum and zero dampening"
    )

    if weight_decay != 0:
        p = (1 - lr * weight_decay) * p
    if momentum != 0:
        b = g if first(b) else momentum * b + (1 - dampening) * g
        update = g + momentum * b if nesterov else b
    else:
        update = g
    p = p - lr * update
