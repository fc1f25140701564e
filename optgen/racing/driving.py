"""Makes any entrant's optimizer for a model, and gives each step what it asks for."""

import inspect
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from optgen import optim
from optgen.racing.entrants import Entrant

SCHEDULES = ("decay", "constant")
_OWN_FALLBACK_RATE = "adamw_lr"
_NOTHING_TO_STEP = "no parameter of this model is for"


class Driver:
    def __init__(
        self,
        entrant: Entrant,
        model: nn.Module,
        rate: float | None,
        fallback_rate: float | None = None,
    ) -> None:
        self._entrant = entrant
        settings = {key: x for key, x in entrant.settings.items() if key != "lr"}
        if rate is not None:
            settings[entrant.rate_key] = rate
        schedule = (
            None if entrant.declares("schedule") else settings.pop("schedule", None)
        )
        if schedule not in (None, *SCHEDULES):
            raise ValueError(f"`schedule` must be one of {SCHEDULES}, not {schedule!r}")
        self._sparse = _takes_only_sparse(entrant.cls)
        if self._sparse:
            settings.setdefault("fallback", False)
        if fallback_rate is not None:
            settings = self._with_fallback_rate(settings, fallback_rate)
        self.optimizer = _created(model, entrant.cls, settings)

        groups = self.optimizer.param_groups
        # An average of the weights has this key too, but starts in training mode.
        schedule_free = groups[0].get("train_mode") is False
        self.schedule = schedule or ("constant" if schedule_free else "decay")
        keys = [entrant.rate_key if entrant.rate_key in x else "lr" for x in groups]
        self._peaks = [(key, x.get(key)) for key, x in zip(keys, groups, strict=True)]
        self._params = [p for group in groups for p in group["params"]]
        members = getattr(self.optimizer, "optimizers", {"": self.optimizer}).values()
        self._asked = {
            name: argument.default is argument.empty
            for member in members
            for name, argument in inspect.signature(member.step).parameters.items()
        }
        """The arguments of `step`, and whether each is required."""

    def _with_fallback_rate(
        self, settings: dict[str, Any], rate: float
    ) -> dict[str, Any]:
        if self._has_own_fallback():
            return {_OWN_FALLBACK_RATE: rate} | settings
        options = {"lr": rate} | settings.get("fallback_options", {})
        return settings | {"fallback_options": options}

    def _has_own_fallback(self) -> bool:
        given = self._entrant.settings.keys() & {"fallback", "fallback_options"}
        return self._entrant.declares(_OWN_FALLBACK_RATE) and not given

    def needs_fallback_rate(self) -> bool:
        """Whether AdamW steps a part of the model, at a rate that the user left open."""
        settings = self._entrant.settings
        if self._has_own_fallback():
            return _OWN_FALLBACK_RATE not in settings
        return (
            isinstance(self.optimizer, optim.Combined)
            and "fallback" not in settings
            and "lr" not in settings.get("fallback_options", {})
        )

    def switch(self, mode: str) -> None:
        """Calls `train()` or `eval()`, if the optimizer has it."""
        getattr(self.optimizer, mode, bool)()

    def scale_rates(self, factor: float) -> None:
        groups = self.optimizer.param_groups
        for group, (key, peak) in zip(groups, self._peaks, strict=True):
            if peak is not None:
                group[key] = peak * factor

    def step(self, loss_of: Callable[[], Tensor], probes: torch.Generator) -> float:
        """The loss before the step. `probes` draws the Hessian's random vectors."""
        inputs: dict[str, Any] = {}
        losses: list[float] = []
        wants_hessian = "hessian" in self._asked
        # timm's mark of a class that differentiates the gradients itself.
        second_order = bool(getattr(self.optimizer, "is_second_order", False))

        @torch.enable_grad()
        def closure() -> Tensor:
            self.optimizer.zero_grad()
            # The fused kernels of attention have no second derivative.
            twice = wants_hessian or second_order
            with sdpa_kernel(SDPBackend.MATH) if twice else nullcontext():
                loss = loss_of()
            if wants_hessian:
                diagonal = optim.hessian_diagonal(loss, self._params, generator=probes)
                inputs["hessian"] = [diagonal[p] for p in self._params]
            loss.backward(create_graph=second_order)
            self._fit_gradients()
            losses.append(loss.item())
            return loss

        if self._asked.get("closure"):
            self.optimizer.step(closure)
        else:
            loss = closure().detach()
            self.optimizer.step(
                **inputs, **{"loss": loss} if "loss" in self._asked else {}
            )
        return losses[0]

    def _fit_gradients(self) -> None:
        for p in self._params:
            if p.grad is not None and p.grad.is_sparse != self._sparse:
                p.grad = _as_rows(p.grad) if self._sparse else p.grad.to_dense()


def _as_rows(grad: Tensor) -> Tensor:
    """`to_sparse(1)`, which takes many times as long as a small model's whole step."""
    if not grad.ndim:
        return grad.to_sparse()
    rows = grad.unsqueeze(-1).flatten(1).any(1).nonzero().T
    return torch.sparse_coo_tensor(
        rows, grad[rows[0]], grad.shape, check_invariants=False
    )


def _takes_only_sparse(cls: Any) -> bool:
    sparse = getattr(getattr(cls, "rule", None), "sparse", None)
    return sparse == "only" or cls is torch.optim.SparseAdam


def _created(model: nn.Module, cls: Any, settings: dict[str, Any]) -> Any:
    with warnings.catch_warnings():
        # AdamW would race under the entrant's name.
        warnings.filterwarnings("error", _NOTHING_TO_STEP)
        try:
            return optim.create(model, cls, **settings)
        except UserWarning as warning:
            if not str(warning).startswith(_NOTHING_TO_STEP):
                raise
            raise ValueError(
                "this model has no hidden matrix for it; `fallback=False` gives it every "
                "parameter"
            ) from None
