from sympy import Max

from optgen import State, ndim, numel, optimizer, reshape, shape
from optgen.specs.muon import lr_ratio, orthogonalized


@optimizer(
    paper="Jordan et al., Muon: An optimizer for hidden layers in neural networks, 2024",
    step=None,
)
def FlatMuon(
    p, g, t,
    b=State("momentum_buffer"),
    *, lr=1e-3, weight_decay=0.1, momentum=0.95, nesterov=True,
    ns_coefficients=(3.4445, -4.775, 2.0315), eps=1e-7, ns_steps=5, adjust_lr_fn=None,
):
    """Muon for convolution kernels too: each is a matrix with a row for an output channel.

    Args:
        weight_decay: each step shrinks the weights by lr times this
        nesterov: blend the gradient with the momentum once more
        ns_coefficients: a, b and c of the Newton-Schulz polynomial
        eps: the least norm that a matrix is divided by
        ns_steps: the number of Newton-Schulz rounds
        adjust_lr_fn: how lr follows the shape: None or "original", "match_rms_adamw",
            or "spectral_unclamped"
    """
    assert lr >= 0
    assert momentum >= 0
    assert weight_decay >= 0
    assert ns_steps < 100
    assert ndim(p) >= 2, f"FlatMuon needs two dimensions or more, but a parameter has size {shape(p)}"

    rows = shape(p)[0]
    columns = numel(p) // Max(rows, 1)
    b = b + (1 - momentum) * (g - b)
    direction = reshape(g + momentum * (b - g) if nesterov else b, (rows, columns))
    ratio = lr_ratio(adjust_lr_fn, rows, columns)
    update = reshape(orthogonalized(direction, rows > columns, ns_coefficients, ns_steps, eps), shape(p))
    p = (1 - lr * weight_decay) * p - lr * ratio * update
