from sympy import Max

from optgen import Peer, Shared, State, optimizer

NOT_TRAINING = "call `optimizer.train()` before `step()`, and again after each `eval()`"
UNPATCHABLE = {
    "weight_decay": "a decay has to move `z` as well as the parameter",
    "p": "its parameter is tied to `z` and to an average of its own",
}


def train(p, z, training, momentum):
    """Moves the parameters to where gradients are taken. Call it before training."""
    if not training:
        p = p + (1 - momentum) * (z - p)
    training = True


def eval(p, z, training, momentum):
    """Moves the parameters to their average. Call it before evaluating or saving."""
    if training:
        p = p + (1 - 1 / momentum) * (z - p)
    training = False


def averaging(t, lr, lr_max, weight_sum, warmup_steps, r, weight_lr_power):
    """The step size, this step's share of the average, and the two running values."""
    step_size = lr * t / warmup_steps if t < warmup_steps else lr
    lr_max = Max(lr_max, step_size)
    weight = t**r * lr_max**weight_lr_power
    weight_sum = weight_sum + weight
    return step_size, weight / weight_sum if weight_sum > 0 else 0, lr_max, weight_sum


@optimizer(
    paper="Defazio et al., The Road Less Scheduled, arXiv:2405.15682",
    follows="schedulefree.SGDScheduleFree",
    peer=Peer(
        in_group={"step": "k", "lr_max": "lr_max", "weight_sum": "weight_sum"},
        unused=("scheduled_lr",),
    ),
    methods=(train, eval),
    unpatchable=UNPATCHABLE,
)
def SGDScheduleFree(
    p, g, t,
    z=State("z", init=lambda p: p, exact=True),
    lr_max=State("lr_max", shape="scalar", dtype="float64"),
    weight_sum=State("weight_sum", shape="scalar", dtype="float64"),
    training=Shared("train_mode", False),
    *, lr=1.0, momentum=0.9, weight_decay=0, warmup_steps=0, r=0.0, weight_lr_power=2,
):
    """SGD that averages its iterates, in place of a learning-rate schedule.

    Args:
        momentum: the average's share in the training point
        weight_decay: adds this multiple of the weights to the gradient
        warmup_steps: the steps over which lr rises linearly
        r: an iterate's weight in the average grows as t to this power
        weight_lr_power: the power of the largest lr so far in that weight
    """
    assert lr >= 0
    assert 0 < momentum < 1
    assert weight_decay >= 0
    assert warmup_steps >= 0
    assert weight_lr_power >= 0
    assert training, NOT_TRAINING

    step_size, share, lr_max, weight_sum = averaging(
        t, lr, lr_max, weight_sum, warmup_steps, r, weight_lr_power
    )
    update = g + weight_decay * p if weight_decay != 0 else g
    p = p + share * (z - p) - step_size * (1 - momentum * (1 - share)) * update
    z = z - step_size * update
