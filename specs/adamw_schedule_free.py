from sympy import sqrt

from optgen import Peer, Shared, State, optimizer
from optgen.specs.sgd_schedule_free import NOT_TRAINING, UNPATCHABLE, averaging


def train(p, z, training, betas):
    """Moves the parameters to where gradients are taken. Call it before training."""
    if not training:
        p = p + (1 - betas[0]) * (z - p)
    training = True


def eval(p, z, training, betas):
    """Moves the parameters to their average. Call it before evaluating or saving."""
    if training:
        p = p + (1 - 1 / betas[0]) * (z - p)
    training = False


@optimizer(
    paper="Defazio et al., The Road Less Scheduled, arXiv:2405.15682",
    follows="schedulefree.AdamWScheduleFree",
    peer=Peer(
        in_group={"step": "k", "lr_max": "lr_max", "weight_sum": "weight_sum"},
        unused=("scheduled_lr",),
    ),
    methods=(train, eval),
    unpatchable=UNPATCHABLE,
)
def AdamWScheduleFree(
    p, g, t,
    z=State("z", init=lambda p: p, exact=True), v=State("exp_avg_sq"),
    lr_max=State("lr_max", shape="scalar", dtype="float64"),
    weight_sum=State("weight_sum", shape="scalar", dtype="float64"),
    training=Shared("train_mode", False),
    *, lr=0.0025, betas=(0.9, 0.999), eps=1e-8, weight_decay=0, warmup_steps=0, r=0.0,
    weight_lr_power=2.0,
):
    """AdamW that averages its iterates, in place of a learning-rate schedule.

    Args:
        betas: the average's share in the training point; the second moment's decay rate
        weight_decay: adds this multiple of the weights to the update
        warmup_steps: the steps over which lr rises linearly
        r: an iterate's weight in the average grows as t to this power
        weight_lr_power: the power of the largest lr so far in that weight
    """
    beta1, beta2 = betas
    assert lr >= 0
    assert 0 < beta1 <= 1 and 0 <= beta2 < 1
    assert eps >= 0
    assert weight_decay >= 0
    assert warmup_steps >= 0
    assert weight_lr_power >= 0
    assert training, NOT_TRAINING

    step_size, share, lr_max, weight_sum = averaging(
        t, lr, lr_max, weight_sum, warmup_steps, r, weight_lr_power
    )
    v = beta2 * v + (1 - beta2) * g**2
    update = g / (sqrt(v / (1 - beta2**t)) + eps)
    if weight_decay != 0:
        update = update + weight_decay * p
    p = p + share * (z - p) - step_size * (1 - beta1 * (1 - share)) * update
    z = z - step_size * update
