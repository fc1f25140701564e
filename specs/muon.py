from sympy import Max, sqrt

from optgen import State, cast, ndim, optimizer, reshape, shape
from optgen.specs.muon_blocks import layout
from optgen.specs.orthogonalization import bfloat16_norm, quintic


def orthogonalized(x, tall, coefficients, steps, eps):
    """Each matrix of `x` near its closest semi-orthogonal one, by Newton-Schulz in bfloat16."""
    # `newton_schulz` would bring its tables, Gram form and stricter checks into Muon's code.
    a, b, c = coefficients
    x = cast(x, "bfloat16")
    x = x / bfloat16_norm(x, eps)
    if tall:
        x = x.T
    for _ in range(steps):
        x = quintic(x, a, b, c)
    return x.T if tall else x


def lr_ratio(adjust_lr_fn, rows, columns):
    assert adjust_lr_fn in (None, "original", "match_rms_adamw", "spectral_unclamped"), (
        f"Adjust learning rate function {adjust_lr_fn} is not supported"
    )
    if adjust_lr_fn == "match_rms_adamw":
        return 0.2 * sqrt(Max(rows, columns))
    if adjust_lr_fn == "spectral_unclamped":
        return sqrt(rows / columns)
    return sqrt(Max(1, rows / columns))


@optimizer(
    paper="Jordan et al., Muon: An optimizer for hidden layers in neural networks, 2024",
    follows="torch.optim.Muon",
    keywords="* batch_dims",
    optional=("batch_dims",),
    step=None,
    complex=False,
    blockwise=("batch_dims", None),
)
def Muon(
    p, g, t,
    b=State("momentum_buffer", argument="muon_momentum_bufs"),
    *, lr=1e-3, weight_decay=0.1, momentum=0.95, nesterov=True,
    ns_coefficients=(3.4445, -4.775, 2.0315), eps=1e-7, ns_steps=5, adjust_lr_fn=None,
    batch_dims=None,
):
    """Momentum, orthogonalised, for matrices.

    Args:
        weight_decay: each step shrinks the weights by lr times this
        nesterov: blend the gradient with the momentum once more
        ns_coefficients: a, b and c of the Newton-Schulz polynomial
        eps: the least norm that a matrix is divided by
        ns_steps: the number of Newton-Schulz rounds
        adjust_lr_fn: how lr follows the shape: None or "original", "match_rms_adamw",
            or "spectral_unclamped"
        batch_dims: None takes only matrices. With a number, that many leading dimensions
            count matrices, and those after the rows are flattened, as for a kernel
    """
    assert lr >= 0, f"Learning rate should be >= 0 but is: {lr}"
    assert momentum >= 0, f"momentum should be >= 0 but is: {momentum}"
    assert weight_decay >= 0, f"weight decay should be >= 0 but is: {weight_decay}"
    assert ns_steps < 100, "Number of steps must be less than 100 for computational efficiency"
    assert batch_dims in (None, 0, 1, 2)
    stacked = 0 if batch_dims is None else batch_dims
    assert ndim(p) == 2 or batch_dims is not None, (
        f"Muon only supports 2D parameters whereas we found a parameter with size: {shape(p)}"
    )
    assert ndim(p) >= stacked + 2, f"batch_dims={batch_dims} leaves no matrix in size {shape(p)}"

    count, rows, columns = layout(p, stacked)
    b = b + (1 - momentum) * (g - b)
    direction = g + momentum * (b - g) if nesterov else b
    ratio = lr_ratio(adjust_lr_fn, rows, columns)
    X = reshape(direction, (count, rows, columns))
    update = reshape(orthogonalized(X, rows > columns, ns_coefficients, ns_steps, eps), shape(p))
    p = (1 - lr * weight_decay) * p - lr * ratio * update
