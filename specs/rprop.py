from sympy import Max, Min, sign

from optgen import State, optimizer


@optimizer(
    paper="Riedmiller and Braun, A Direct Adaptive Method for Faster Backpropagation Learning, 1993",
    follows="torch.optim.Rprop",
    keywords="* capturable foreach maximize differentiable",
)
def Rprop(
    p, g, t,
    previous=State("prev"), size=State("step_size", init=lambda lr: lr),
    *, lr=1e-2, etas=(0.5, 1.2), step_sizes=(1e-6, 50),
):
    """A step size for each element, which grows while the gradient keeps its sign.

    Args:
        lr: each element's first step size
        etas: a step size's factors where the sign flips, and where it holds
        step_sizes: the least and the greatest step size
    """
    etaminus, etaplus = etas
    step_size_min, step_size_max = step_sizes
    assert lr >= 0, f"Invalid learning rate: {lr}"
    assert 0 < etaminus < 1 < etaplus, f"Invalid eta values: {etaminus}, {etaplus}"

    agreement = g * previous
    factor = etaplus if agreement > 0 else etaminus if agreement < 0 else 1
    size = Min(Max(size * factor, step_size_min), step_size_max)
    previous = 0 if agreement < 0 else g
    update = sign(previous)
    p = p - size * update
