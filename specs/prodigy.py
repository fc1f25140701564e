from math import inf

from sympy import Abs, Max, Min, sqrt

from optgen import Peer, Shared, State, optimizer, sum


@optimizer(
    paper="Mishchenko and Defazio, Prodigy: An Expeditiously Adaptive Parameter-Free Learner, arXiv:2306.06101",
    follows="prodigyopt.Prodigy",
    peer=Peer(flat=("s", "p0"), unused=("k", "d_hat", "d_denom"), only={"slice_p": 1}),
    step="int",
    unpatchable={"weight_decay": "its decay is scaled by the step size that it learns, not by `lr`"},
)
def Prodigy(
    p, g, t,
    # These three are scaled by d, which starts below the range of float16.
    m=State("exp_avg", dtype="float32"),
    v=State("exp_avg_sq", dtype="float32"),
    s=State("s", dtype="float32"),
    p0=State("p0", init=lambda p: p, exact=True),
    d=Shared("d", lambda d0: d0),
    d_max=Shared("d_max", lambda d0: d0),
    numerator=Shared("d_numerator"),
    *, lr=1.0, betas=(0.9, 0.999), beta3=None, eps=1e-8, weight_decay=0, decouple=True,
    use_bias_correction=False, safeguard_warmup=False, d0=1e-6, d_coef=1.0, growth_rate=inf,
):
    """Adam that learns its step size, from an estimate of the distance to the solution.

    Args:
        lr: multiplies the learnt step size; 0 freezes a group
        beta3: the decay rate of the sums that estimate d; None is sqrt(beta2)
        eps: added to the denominator, times d
        decouple: apply the decay to the weights, not through the gradient
        use_bias_correction: correct both moments for their start at zero
        safeguard_warmup: keep lr out of the denominator of the estimate
        d0: the first estimate of the distance d
        d_coef: multiplies the estimate of d
        growth_rate: the most that d is multiplied by in a step, once it has left d0
    """
    beta1, beta2 = betas
    assert lr >= 0
    assert 0 <= beta1 < 1 and 0 <= beta2 < 1
    assert beta3 is None or 0 <= beta3 <= 1
    assert eps > 0
    assert weight_decay >= 0
    assert d0 > 0
    assert d_coef > 0
    assert growth_rate >= 1

    memory = sqrt(beta2) if beta3 is None else beta3
    correction = sqrt(1 - beta2**t) / (1 - beta1**t) if use_bias_correction else 1
    step_size = d * lr * correction
    # A group with lr = 0 is frozen: its states stand still and do not count towards d.
    active = 1 if lr > 0 else 0
    if weight_decay != 0 and not decouple:
        g = g + weight_decay * p
    if beta1 > 0:
        m = (beta1 if lr > 0 else 1) * m + active * (1 - beta1) * d * g
        direction = m
    else:
        direction = d * g
    v = (beta2 if lr > 0 else 1) * v + active * (1 - beta2) * d**2 * g**2
    s = (memory if lr > 0 else 1) * s + active * d / d0 * (d if safeguard_warmup else step_size) * g

    progress = sum(d / d0 * step_size * g * (p0 - p), over="optimizer")
    denominator = sum(active * Abs(s), over="optimizer")
    if denominator > 0:
        numerator = memory * numerator + progress
        estimate = d_coef * numerator / denominator
        d_max = Max(d_max, estimate)
        d = Min(d_max, growth_rate * (Max(d, estimate) if d == d0 else d))
    else:
        step_size = 0
    if weight_decay != 0 and decouple:
        p = (1 - step_size * weight_decay) * p
    update = direction / (sqrt(v) + d * eps)
    p = p - step_size * update
