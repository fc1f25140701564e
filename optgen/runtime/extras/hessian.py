"""An estimate for the optimizers whose `step` takes a `hessian`."""

from collections.abc import Iterable

import torch
from torch import Tensor


def hessian_diagonal(
    loss: Tensor,
    params: Iterable[Tensor],
    *,
    num_samples: int = 1,
    distribution: str = "rademacher",
    generator: torch.Generator | None = None,
) -> dict[Tensor, Tensor]:
    """Hutchinson's estimate of the diagonal of the Hessian of `loss`, by parameter.

    It is the mean of `z * (H @ z)` over random `z`. Call it before `loss.backward()`:
    it keeps the graph, and leaves each `.grad` as it is.

    Args:
        loss: one number, with its graph
        params: those that need no gradient are left out
        num_samples: how many `z` to draw; each costs about two backward passes
        distribution: of the elements of `z`: "rademacher" (signs) or "gaussian"
        generator: where `z` comes from, in place of torch's global generator
    """
    if distribution not in ("rademacher", "gaussian"):
        raise ValueError(
            f"`distribution` must be 'rademacher' or 'gaussian', not {distribution!r}"
        )
    if num_samples < 1:
        raise ValueError(f"`num_samples` must be at least 1, not {num_samples}")
    if not isinstance(loss, Tensor) or not loss.requires_grad:
        raise ValueError("`loss` has no graph: compute it with gradients enabled")
    if isinstance(params, Tensor):
        raise TypeError("`params` must be an iterable of tensors, not one tensor")
    params = list(params)
    if not all(isinstance(p, Tensor) for p in params):
        raise TypeError("`params` must be the tensors themselves, not groups or pairs")
    estimates = {p: torch.zeros_like(p) for p in params if p.requires_grad}
    if not estimates:
        raise ValueError("`params` has no tensor that needs a gradient, or is used up")
    if any(p.is_complex() for p in estimates):
        raise TypeError("the Hessian of complex parameters is not estimated")

    def probe(p: Tensor) -> Tensor:
        device = p.device if generator is None else generator.device
        z = torch.empty_like(p, device=device, memory_format=torch.contiguous_format)
        if distribution == "gaussian":
            return z.normal_(generator=generator).to(p.device)
        return (2 * z.random_(2, generator=generator) - 1).to(p.device)

    wanted = list(estimates)
    grads = torch.autograd.grad(loss, wanted, create_graph=True, allow_unused=True)
    # A gradient that is missing or constant has no curvature, and cannot be derived.
    curved = {
        p: grad
        for p, grad in zip(wanted, grads, strict=True)
        if grad is not None and grad.requires_grad
    }
    if any(grad.is_sparse for grad in curved.values()):
        raise TypeError("the Hessian of sparse gradients is not estimated")
    for _ in range(num_samples if curved else 0):
        probes = [probe(p) for p in curved]
        products = torch.autograd.grad(
            [*curved.values()], [*curved], probes, retain_graph=True, allow_unused=True
        )
        for p, z, product in zip(curved, probes, products, strict=True):
            if product is not None:
                estimates[p].addcmul_(product, z, value=1 / num_samples)
    return estimates
