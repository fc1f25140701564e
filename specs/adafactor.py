from sympy import Max, Min, sqrt

from optgen import State, machine_eps, mean, ndim, optimizer


def rms(x):
    return sqrt(mean(x**2))


@optimizer(
    paper="Shazeer and Stern, Adafactor, arXiv:1804.04235",
    follows="torch.optim.Adafactor",
    keywords="* foreach maximize",
    complex=False,
)
def Adafactor(
    p, g, t,
    row=State("row_var", shape="row"), col=State("col_var", shape="column"), v=State("variance"),
    *, lr=1e-2, beta2_decay=-0.8, eps=(None, 1e-3), d=1.0, weight_decay=0.0,
):
    """Adam's second moment, kept for a matrix as one row and one column.

    Args:
        lr: caps the relative step size, which is otherwise 1 / sqrt(t)
        beta2_decay: a new squared gradient has the weight t to this power
        eps: floors for the denominator (None: machine epsilon) and the weights' RMS
        d: the largest root mean square of an update
        weight_decay: each step shrinks the weights by lr times this
    """
    eps1, eps2 = eps
    assert lr >= 0, f"Learning rate should be >= 0 but is: {lr}"
    assert beta2_decay <= 0, f"beta2_decay should be <= 0 but is: {beta2_decay}"
    assert eps1 is None or eps1 >= 0, f"epsilon1 should be >= 0 but is: {eps1}"
    assert eps2 >= 0, f"epsilon2 should be >= 0 but is: {eps2}"
    assert d >= 1, f"Clipping threshold d should be >= 1 but is: {d}"
    assert weight_decay >= 0, f"weight_decay should be >= 0 but is: {weight_decay}"

    floor = machine_eps(p) if eps1 is None else eps1
    weight = t**beta2_decay
    step_size = Max(eps2, rms(p)) * Min(lr, 1 / sqrt(t))
    if weight_decay != 0:
        p = (1 - lr * weight_decay) * p
    if ndim(p) > 1:
        row = row + weight * (mean(g**2, dim=-1) - row)
        col = col + weight * (mean(g**2, dim=-2) - col)
        estimate = row * col / Max(mean(row, dim=-2), floor)
    else:
        v = v + weight * (g**2 - v)
        estimate = v
    scaled = g / sqrt(Max(estimate, floor**2))
    update = scaled / Max(1, rms(scaled) / d)
    p = p - step_size * update
