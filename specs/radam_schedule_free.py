from sympy import sqrt

from optgen import Peer, Shared, State, optimizer
from optgen.specs.adamw_schedule_free import eval, train
from optgen.specs.radam import rectification
from optgen.specs.sgd_schedule_free import NOT_TRAINING, UNPATCHABLE, averaging


@optimizer(
    paper="Defazio et al., The Road Less Scheduled, arXiv:2405.15682",
    follows="schedulefree.RAdamScheduleFree",
    peer=Peer(
        in_group={"step": "k", "lr_max": "lr_max", "weight_sum": "weight_sum"},
        unused=("scheduled_lr",),
    ),
    keywords="* silent_sgd_phase maximize",
    methods=(train, eval),
    unpatchable=UNPATCHABLE,
)
def RAdamScheduleFree(
    p, g, t,
    z=State("z", init=lambda p: p, exact=True), v=State("exp_avg_sq"),
    lr_max=State("lr_max", shape="scalar", dtype="float64"),
    weight_sum=State("weight_sum", shape="scalar", dtype="float64"),
    training=Shared("train_mode", False),
    *, lr=0.0025, betas=(0.9, 0.999), eps=1e-8, weight_decay=0, r=0.0, weight_lr_power=2.0,
    silent_sgd_phase=True,
):
    """Schedule-free AdamW, with RAdam's rectification in place of a warm-up.

    Args:
        betas: the average's share in the training point; the second moment's decay rate
        weight_decay: adds this multiple of the weights to the update
        r: an iterate's weight in the average grows as t to this power
        weight_lr_power: the power of the largest step size so far in that weight
        silent_sgd_phase: stand still until the second moment can be trusted, in place of SGD
    """
    beta1, beta2 = betas
    assert lr >= 0
    assert 0 < beta1 <= 1 and 0 <= beta2 < 1
    assert eps >= 0
    assert weight_decay >= 0
    assert weight_lr_power >= 0
    assert training, NOT_TRAINING

    v = beta2 * v + (1 - beta2) * g**2
    n, factor = rectification(beta2, t)
    if n > 4:
        rate = lr * factor / sqrt(1 - beta2**t)
        update = g / (sqrt(v / (1 - beta2**t)) + eps)
    else:
        rate = 0 if silent_sgd_phase else lr
        update = g
    if weight_decay != 0:
        update = update + weight_decay * p
    step_size, share, lr_max, weight_sum = averaging(
        t, rate, lr_max, weight_sum, 1, r, weight_lr_power
    )
    p = p + share * (z - p) - step_size * (1 - beta1 * (1 - share)) * update
    z = z - step_size * update
