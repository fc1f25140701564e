from sympy import Max, sqrt

from optgen import Peer, State, first, ndim, norm, optimizer, randn, reshape, shape
from optgen.specs.adam import check_adam_arguments
from optgen.specs.galore import sides

GROWTH = 1.01
TINY = 1e-8


def projected_shape(p, rank):
    return sides(p)[1], rank


@optimizer(
    paper="Zhu et al., APOLLO: SGD-like Memory, AdamW-level Performance, arXiv:2412.05270",
    follows="apollo_torch.APOLLOAdamW",
    peer=Peer(outside=("scale_front", "disable_nl"), only={"projector": None}),
    keywords="* rank scale_type scale update_proj_gap maximize",
    step="int",
    complex=False,
)
def APOLLO(
    p, g, t,
    m=State("exp_avg"), v=State("exp_avg_sq"),
    M=State("projected_exp_avg", shape=projected_shape),
    V=State("projected_exp_avg_sq", shape=projected_shape),
    last_norm=State("scaled_grad", shape="scalar", dtype="float32"),
    *, lr=1e-3, betas=(0.9, 0.999), eps=1e-6, weight_decay=0.0, correct_bias=True,
    scale_front=False, disable_nl=False,
    rank=None, scale_type="channel", scale=1.0, update_proj_gap=200,
):
    """Scales the gradient as Adam scales a random projection of it, in groups with a `rank`.

    Args:
        weight_decay: each step shrinks the weights by lr times this
        correct_bias: correct both moments for their start at zero
        scale_front: apply `scale` before the limit on the norm's growth
        disable_nl: let the update's norm grow by more than 1% in a step
        rank: the size of the projection, or None for AdamW
        scale_type: "channel" for a factor for each index of the longer side; "tensor" for one
        scale: its square root multiplies a scaled gradient
        update_proj_gap: the steps between two draws of the projection
    """
    beta1, beta2 = betas
    check_adam_arguments(lr, beta1, beta2, eps, weight_decay)
    assert rank is None or (rank >= 1 and rank % 1 == 0)
    assert scale_type in ("channel", "tensor")
    assert scale >= 0
    assert update_proj_gap >= 1 and update_proj_gap % 1 == 0

    correction = sqrt(1 - beta2**t) / (1 - beta1**t) if correct_bias else 1
    if rank is not None and ndim(p) > 1 and shape(p)[0] > 0:
        shorter, longer = sides(p)
        tall = shape(p)[0] == longer
        G = reshape(g, (shape(p)[0], -1))
        P = randn((shorter, rank), key=(t - 1) // update_proj_gap) / sqrt(rank)
        R = (G if tall else G.T) @ P
        M = beta1 * M + (1 - beta1) * R
        V = beta2 * V + (1 - beta2) * R**2
        N = M / (sqrt(V) + eps)
        if scale_type == "channel":
            S = norm(N, dim=-1) / (norm(R, dim=-1) + TINY)
            scaled = reshape(G * (S if tall else S.T), shape(p))
        else:
            scaled = g * norm(N) / (norm(R) + TINY)
        limiter = 1
        if not disable_nl:
            size = norm(scaled) * (sqrt(scale) if scale_front else 1)
            limiter = 1 if first(last_norm) else Max(1, size / (last_norm + TINY) / GROWTH)
            last_norm = size / limiter
        update = correction * sqrt(scale) / limiter * scaled
    else:
        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g**2
        update = correction * m / (sqrt(v) + eps)
    p = p - lr * update
    if weight_decay != 0:
        p = (1 - lr * weight_decay) * p
