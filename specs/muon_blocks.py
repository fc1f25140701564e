"""What the optimizers with the group keys `use_muon`, `batch_dims` and `split` share."""

from sympy import Max, Min, sqrt

from optgen import bands, leading, ndim, nesting, numel, reshape, shape, sum, unbands

# In a group with use_muon=False, pytorch_optimizer reads the plain keys for AdamW.
ADAMW_KEYS = {"lr": {"adamw_lr": None}, "betas": "adamw_betas", "weight_decay": "adamw_wd"}


def layout(p, batch_dims):
    """The number of matrices in `p`, their rows and their columns."""
    count = (shape(p)[0] if batch_dims > 0 else 1) * (shape(p)[1] if batch_dims > 1 else 1)
    rows = shape(p)[batch_dims]
    return count, rows, numel(p) // Max(count * rows, 1)


def takes_muon(p, use_muon, batch_dims):
    """By shape, thin matrices, position tables and depthwise kernels are left to AdamW."""
    assert batch_dims in (0, 1, 2)
    assert use_muon is None or use_muon is True or use_muon is False
    assert use_muon is not True or ndim(p) >= batch_dims + 2, (
        f"use_muon=True needs matrices, but with batch_dims={batch_dims} there is none "
        f"in a parameter of size {shape(p)}"
    )
    _, rows, columns = layout(p, batch_dims)
    short, long = Min(rows, columns), Max(rows, columns)
    suits = shape(p)[batch_dims + 1] > 1 and short >= 4 and long <= 128 * short
    return suits if use_muon is None else use_muon is True


def mean_height(rows, split):
    equal = 1 if split is None or nesting(split) != 0 else split
    return rows / Max(equal, len(split if nesting(split) == 1 else ()), 1)


def as_blocks(x, p, batch_dims, split):
    """`x` as a stack of blocks; their heights, as a tensor; and whether they are tall."""
    count, rows, columns = layout(p, batch_dims)
    equal = split if split is not None and nesting(split) == 0 else 1
    assert equal >= 1 and equal % 1 == 0 and rows % equal == 0, (
        f"the rows do not make split={split} equal blocks"
    )
    x = reshape(x, (count, rows, -1))
    height = mean_height(rows, split)
    ones = leading(x, 1) ** 0
    heights = sum(bands(ones, split), dim=-2) if nesting(split) == 1 else height
    return bands(x, split), heights, height > columns


def joined(blocks, p, split):
    return reshape(unbands(blocks, split), shape(p))


def shape_factor(adjust_lr_fn, rows, columns):
    if adjust_lr_fn == "match_rms_adamw":
        return 0.2 * sqrt(Max(rows, columns))
    if adjust_lr_fn == "rms_to_rms":
        return sqrt(rows / columns)
    return sqrt(Max(1, rows / columns))


def adamw_share(adamw_lr, base_lr):
    """AdamW's part of `lr`, which is constant so that a schedule of `lr` moves both."""
    assert adamw_lr is None or adamw_lr >= 0
    return 1 if adamw_lr is None or base_lr == 0 else adamw_lr / base_lr


def adam_direction(g, m, v, t, betas, eps):
    """Adam's step at a learning rate of 1, and its new moments."""
    beta1, beta2 = betas
    m = beta1 * m + (1 - beta1) * g
    v = beta2 * v + (1 - beta2) * g**2
    return m / (1 - beta1**t) / (sqrt(v / (1 - beta2**t)) + eps), m, v
