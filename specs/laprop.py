from sympy import sqrt

from optgen import Peer, State, optimizer


@optimizer(
    paper="Ziyin et al., LaProp: Separating Momentum and Adaptivity in Adam, arXiv:2002.04839",
    follows="timm.optim.LaProp",
    peer=Peer(only={"caution": False, "corrected_weight_decay": False}),
)
def LaProp(
    p, g, t,
    m=State("exp_avg"),
    m_weight=State("exp_avg_lr_1", shape="scalar", dtype="float64"),
    v_weight=State("exp_avg_lr_2", shape="scalar", dtype="float64"),
    v=State("exp_avg_sq"),
    *, lr=4e-4, betas=(0.9, 0.999), eps=1e-15, weight_decay=0.0,
):
    """Momentum of the normalised gradient, with the learning rate inside it.

    Args:
        weight_decay: each step shrinks the weights by lr times this
    """
    beta1, beta2 = betas
    assert lr >= 0
    assert 0 <= beta1 < 1 and 0 <= beta2 < 1
    assert eps >= 0
    assert weight_decay >= 0

    v_weight = beta2 * v_weight + (1 - beta2)
    v = beta2 * v + (1 - beta2) * g**2
    m_weight = beta1 * m_weight + (1 - beta1) * lr
    m = beta1 * m + (1 - beta1) * lr * g / (sqrt(v) * (1 / sqrt(v_weight)) + eps)
    # Under lr = 0 the weight decays towards 0, and its inverse would overflow float32.
    update = m * (1 / m_weight if m_weight > 1e-30 else 0)
    p = p - lr * update
    if weight_decay != 0:
        p = (1 - lr * weight_decay) * p
