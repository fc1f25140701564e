from sympy import Max, sqrt

from optgen import Peer, State, optimizer
from optgen.specs.adafactor import rms
from optgen.specs.adam import check_adam_arguments


@optimizer(
    paper="Choi et al., On Empirical Comparisons of Optimizers for Deep Learning, arXiv:1910.05446",
    follows="timm.optim.NAdamW",
    peer=Peer(only={"caution": False, "corrected_weight_decay": False}),
    keywords="* maximize foreach capturable clipping_threshold",
)
def NAdamW(
    p, g, t,
    m=State("exp_avg"), v=State("exp_avg_sq"),
    *, lr=1e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=1e-2, clipping_threshold=None,
):
    """AdamW with Nesterov's momentum, and without NAdam's momentum schedule.

    Args:
        eps: added to the denominator
        weight_decay: each step shrinks the weights by lr times this
        clipping_threshold: scale the update down where the normalised gradient's RMS is above this
    """
    beta1, beta2 = betas
    check_adam_arguments(lr, beta1, beta2, eps, weight_decay)
    assert clipping_threshold is None or clipping_threshold > 0

    if weight_decay != 0:
        p = (1 - lr * weight_decay) * p
    m = beta1 * m + (1 - beta1) * g
    v = beta2 * v + (1 - beta2) * g**2
    root = sqrt(v / (1 - beta2**t)) + eps
    update = (beta1 * m + (1 - beta1) * g) / (1 - beta1**t) / root
    if clipping_threshold is not None:
        update = update / Max(1, rms(g / root) / clipping_threshold)
    p = p - lr * update
