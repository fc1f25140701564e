from sympy import sqrt

from optgen import State, optimizer
from optgen.specs.rmsprop import check_rmsprop_arguments


@optimizer(
    paper="Tieleman and Hinton, Neural Networks for Machine Learning, lecture 6.5, 2012",
    follows="super_gradients.training.utils.optimizers.rmsprop_tf.RMSpropTF",
    keywords="",
)
def RMSpropTF(
    p, g, t,
    v=State("square_avg", init=1), a=State("grad_avg"),
    b=State("momentum_buffer", argument="momentum_buffer_list"),
    *, lr=1e-2, alpha=0.9, eps=1e-10, weight_decay=0, momentum=0.0, centered=False,
    decoupled_decay=False, lr_in_momentum=True,
):
    """RMSprop as TensorFlow has it: the mean square starts at one, and eps is under the root.

    Decoupled decay is not scaled by lr, as it is in timm's class of this name.

    Args:
        alpha: the decay rate of the running averages
        eps: added to the mean square, under the root
        centered: use the variance in place of the mean square
        decoupled_decay: apply the decay to the weights, not through the gradient
        lr_in_momentum: apply lr before the momentum, not after it
    """
    check_rmsprop_arguments(lr, alpha, eps, weight_decay, momentum)

    if weight_decay != 0:
        if decoupled_decay:
            p = (1 - weight_decay) * p
        else:
            g = g + weight_decay * p
    v = alpha * v + (1 - alpha) * g**2
    if centered:
        a = alpha * a + (1 - alpha) * g
        d = sqrt(v - a**2 + eps)
    else:
        d = sqrt(v + eps)
    if momentum > 0:
        b = momentum * b + (lr if lr_in_momentum else 1) * g / d
        update = b
    else:
        update = g / d
    p = p - (1 if momentum > 0 and lr_in_momentum else lr) * update
