from sympy import sqrt

from optgen import optimizer, randn, shape


@optimizer(
    paper="Welling and Teh, Bayesian Learning via Stochastic Gradient Langevin Dynamics, ICML 2011",
    complex=False,
    unpatchable={"hyperball": "that patch would take the place of its noisy step"},
)
def SGLD(p, g, t, *, lr=1e-3, weight_decay=0.0, temperature=1.0):
    """SGD with the noise that makes its iterates samples of exp(-loss / temperature).

    Args:
        lr: the step size, which is half of the paper's epsilon
        weight_decay: adds this multiple of the weights to the gradient: a Gaussian prior
        temperature: 1 for a loss summed over the data; 1 / N for its mean over N examples
    """
    assert lr >= 0
    assert weight_decay >= 0
    assert temperature >= 0

    update = g + weight_decay * p if weight_decay != 0 else g
    p = p - lr * update + sqrt(2 * lr * temperature) * randn(shape(p))
