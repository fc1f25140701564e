from sympy import Max, sign, sqrt

from optgen import Peer, State, mean, ndim, norm, numel, optimizer, reshape, shape
from optgen.specs.orthogonalization import check_newton_schulz, newton_schulz

# The values of `norm_type`.
NONE, AUTO, SPECTRAL, SPECTRAL_CONV, SIGN, BIAS, COLUMN, ROW = range(8)
EPS = 1e-8


def spectral(d, p, normalized, max_scale, steps, dtype, gram):
    outputs, inputs = shape(p)[0], shape(p)[1]
    kernel = numel(p) // Max(outputs * inputs, 1)
    X = reshape(d, (outputs, inputs * kernel))
    X = newton_schulz(X, outputs > inputs * kernel, steps=steps, dtype=dtype, gram=gram)
    size = sqrt(outputs if normalized is False else outputs / inputs) / kernel
    return (Max(1, size) if max_scale else size) * reshape(X, shape(p))


def by_lines(d, p, columns, normalized, transpose):
    """Each column at a root mean square of 1, or each row at a norm of 1, unless normalized."""
    outputs = shape(p)[1] if transpose else shape(p)[0]
    inputs = shape(p)[0] if transpose else shape(p)[1]
    if columns:
        weight = (inputs if normalized is True else 1) / sqrt(outputs)
    else:
        weight = 1 if normalized is False else sqrt(inputs)
    if (columns and not transpose) or (transpose and not columns):
        return d / (weight * norm(d, dim=0) + EPS)
    return d / (weight * norm(d, dim=-1) + EPS)


@optimizer(
    paper="Pethick et al., Training Deep Learning Models with Norm-Constrained LMOs, "
    "arXiv:2502.07529",
    follows="pytorch_optimizer.SCION",
    peer=Peer(only={"norm_kwargs": None}),
    keywords="* scale weight_decay weight_decouple normalized transpose max_scale "
    "ns_steps ns_dtype ns_gram maximize",
    step=None,
    complex=False,
)
def Scion(
    p, g, t,
    d=State("d", exact=True),  # int8's noise would double a low-rank step.
    *, lr=1e-3, momentum=0.1, constraint=False, norm_type=1, scale=1.0,
    weight_decay=0.0, weight_decouple=True, normalized=None, transpose=False, max_scale=False,
    ns_steps=5, ns_dtype="bfloat16", ns_gram=False,
):
    """Steps to the point of a norm's ball that lies furthest against the momentum.

    Args:
        momentum: the weight of the new gradient in the average, so 1 keeps no memory
        constraint: shrink the weights by lr, which keeps them in the ball; no other decay applies
        norm_type: 0 for none, 1 for spectral or bias by each parameter's shape, 2 or 3 for
            spectral, 4 for sign, 5 for bias, 6 for column and 7 for row
        scale: the ball's radius
        weight_decouple: apply the decay to the weights, not through the gradient
        normalized: scale the ball down with the number of inputs; None does, but for column
        transpose: the column or row norm takes rows for inputs, as an embedding has them
        max_scale: keep the spectral norm's factor for the shape from falling below 1
        ns_steps: the number of Newton-Schulz rounds
        ns_dtype: the dtype of the rounds: "bfloat16", "float16", or "float32" for at least that
        ns_gram: use the Gram form, which is quicker for long matrices; not in bfloat16
    """
    check_newton_schulz("original", ns_steps, ns_dtype, ns_gram)
    assert lr >= 0
    assert 0 < momentum <= 1
    assert scale > 0
    assert weight_decay >= 0
    assert norm_type in (0, 1, 2, 3, 4, 5, 6, 7)
    assert normalized is None or normalized is True or normalized is False
    assert norm_type not in (SPECTRAL, SPECTRAL_CONV) or ndim(p) >= 2, (
        f"the spectral norm needs two dimensions or more, but a parameter has size {shape(p)}"
    )
    assert norm_type not in (COLUMN, ROW) or ndim(p) == 2, (
        f"the column and row norms need a matrix, but a parameter has size {shape(p)}"
    )

    if constraint:
        p = (1 - lr) * p
    elif weight_decouple:
        p = (1 - lr * weight_decay) * p
    else:
        g = g + weight_decay * p
    d = d + momentum * (g - d)
    if norm_type in (AUTO, SPECTRAL, SPECTRAL_CONV) and ndim(p) >= 2:
        update = spectral(d, p, normalized, max_scale, ns_steps, ns_dtype, ns_gram)
    elif norm_type in (AUTO, BIAS):
        update = d / (sqrt(mean(d**2, dim=0)) + EPS)
    elif norm_type == SIGN:
        update = sign(d) / (1 if normalized is False else shape(p)[1])
    elif norm_type in (COLUMN, ROW):
        update = by_lines(d, p, norm_type == COLUMN, normalized, transpose)
    else:
        update = d
    p = p - lr * scale * update
