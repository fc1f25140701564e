"""The base class of generated optimizers: torch's contract, around an `Engine`."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from .backward import BackwardSteps
from .checkpoints import portable, read_checkpoint
from .choosing import Choice, read_choice
from .engine import Engine, readable
from .inspection import Inspection, apply_method, inspect_step
from .options import check_numbers, check_precision, group_defaults
from .planning import check_parameter
from .replay import replayed, replays_of
from .rule import Entry, Group, Rule
from .shards import is_sharded
from .states import complete, facts_of
from .stepping import in_turns, requests_of, step_modes
from .torch_private import is_flattened, outside_dynamo

Params = Iterable[Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, Tensor]]
StateDtype = torch.dtype | dict[str, torch.dtype] | None


class Route(NamedTuple):
    """The way that a parameter's last step went, and why, if it was a slower one."""

    implementation: str
    reason: str = ""


class GeneratedOptimizer(torch.optim.Optimizer):
    rule: ClassVar[Rule]

    def __init__(
        self,
        params: Params,
        hyperparameters: Group,
        implementation: str | None,
        process_group: Any = None,
        **options: Any,
    ) -> None:
        rule = self.rule
        defaults = group_defaults(rule, hyperparameters, options)
        choice = read_choice(
            rule,
            implementation,
            options["foreach"],
            options["fused"],
            options["differentiable"],
        )
        self._start(choice, process_group)
        super().__init__(params, defaults)
        if rule.eager_state:
            self._allocate_states()

    def _start(self, choice: Choice, process_group: Any = None) -> None:
        self.engine = Engine(self.rule, choice, process_group)
        self._backward: BackwardSteps | None = None
        self._had_matrices = False
        self._replays: list[Any] = []

    @property
    def implementation(self) -> str | None:
        """The implementation that was asked for; `routes` tells what ran."""
        return self.engine.choice.name

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """Whether a GradScaler hands over its tensors, and leaves the rest to `step`."""
        return all(group.get("capturable") for group in self.param_groups)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        try:
            self._admit(self.param_groups[-1])
        except Exception:
            self.param_groups.pop()
            raise
        if self._backward:
            self._backward.attach()

    @torch.no_grad()
    def _admit(self, group: Group) -> None:
        rule = self.rule
        check_numbers(rule, group)
        check_precision(rule, group)
        group.update({info.key: self.param_groups[0][info.key] for info in rule.shared})
        numbers = readable(rule, group)
        if rule.sparse == "only":
            self._refuse(
                group,
                "Sparse",
                lambda p: p.is_sparse,
                "requires dense parameter tensors",
            )
            if not rule.complex:
                self._refuse(
                    group,
                    "Complex",
                    Tensor.is_complex,
                    "does not support complex parameters",
                )
        for p in group["params"]:
            if rule.decomposes and group.get("capturable"):
                check_parameter(rule, p, group)
            if (
                rule.complex or not p.is_complex()
            ):  # Else the step refuses it, as in torch.
                rule.check("parameter", numbers, facts_of(p))
            self._had_matrices |= p.ndim > 1

    def _refuse(
        self, group: Group, kind: str, test: Callable[[Tensor], bool], reason: str
    ) -> None:
        last = len(self.param_groups) - 1
        if places := [[last, i] for i, p in enumerate(group["params"]) if test(p)]:
            raise ValueError(
                f"{kind} params at indices {places}: {self.rule.name} {reason}"
            )

    @torch.no_grad()
    def _allocate_states(self) -> None:
        for group in self.param_groups:
            numbers = readable(self.rule, group)
            for p in group["params"]:
                if p.is_floating_point() or p.is_complex():
                    self.state[p].update(
                        complete(self.rule, {}, p, None, numbers, facts_of(p))[0]
                    )

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Takes one step, after `closure` if there is one, and returns its value."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._step()
        return loss

    # The step is a kernel already, and a user's torch.compile would only freeze its checks.
    @outside_dynamo
    def _step(self) -> None:
        scaler = vars(self)
        scaled = "grad_scale" in scaler or "found_inf" in scaler
        if not scaled and replayed(self._replays, self.param_groups, self.state):
            return
        self._check_capture()
        if not self.engine.plans:
            self._warn_if_flattened()
        with step_modes(bool(self.defaults.get("differentiable"))):
            for requests in in_turns(requests_of(self.param_groups)):
                jobs = self.engine.step(
                    self.param_groups,
                    requests,
                    self.state,
                    scaler.get("grad_scale"),
                    scaler.get("found_inf"),
                )
                self._replays = replays_of(jobs, self.param_groups)

    def _check_capture(self) -> None:
        """A CUDA graph would replay the step count that it saw, with no error."""
        if (
            self.rule.step
            and torch.cuda.is_initialized()
            and torch.cuda.is_current_stream_capturing()
            and not self._step_supports_amp_scaling
        ):
            raise RuntimeError(
                f"capturing a step of {self.rule.name} in a CUDA graph needs capturable=True"
            )

    def _warn_if_flattened(self) -> None:
        if self.rule.reach == "element" and self.rule.facts is None:
            return
        params = [p for group in self.param_groups for p in group["params"]]
        if (
            any(map(is_flattened, params))
            or self._had_matrices
            and all(p.ndim <= 1 for p in params)
        ):
            warnings.warn(
                f"{self.rule.name} depends on each parameter's shape or norm, but these parameters "
                "have been flattened, as FSDP1 and DeepSpeed do, which makes it another "
                "algorithm; shard with `fully_shard` (FSDP2)",
                stacklevel=2,
            )

    def routes(self) -> dict[Tensor, Route]:
        """For each parameter that has been stepped, the way that it last went."""
        params = (p for group in self.param_groups for p in group["params"])
        batches = (
            (p, self.engine.routes.get(position)) for position, p in enumerate(params)
        )
        return {p: Route(b.implementation.name, b.note) for p, b in batches if b}

    def inspect(self, p: Tensor) -> Inspection:
        """What the next step would compute for `p`, by name. It changes nothing."""
        return inspect_step(
            self.rule, self.param_groups, self.state, p, self.engine.process_group
        )

    def step_in_backward(self) -> BackwardSteps:
        """From now on, `backward()` steps each parameter and frees its gradient."""
        if not (self._backward and self._backward.active):
            self._backward = BackwardSteps(self)
        return self._backward

    def share_memory(self) -> None:
        """Moves the states to shared memory, for training in several processes."""
        for entry in self.state.values():
            for key, value in entry.items():
                if key != "step" and isinstance(value, Tensor):
                    value.share_memory_()

    def _method(self, function: Callable[..., Any], modes: Mapping[str, bool]) -> None:
        apply_method(self.rule, self.param_groups, self.state, function, modes)

    def state_dict(self) -> dict[str, Any]:
        if not any(
            is_sharded(p) for group in self.param_groups for p in group["params"]
        ):
            return super().state_dict()

        def make_portable(_: Any, saved: dict[str, Any]) -> None:
            saved["state"] = {
                key: portable(entry) for key, entry in saved["state"].items()
            }

        with self.register_state_dict_post_hook(make_portable, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads copies of the saved states. One that does not fit changes nothing."""
        loaded: dict[Any, Entry] = {}

        # As hooks, so that the user's own run before and after, as they do in torch.
        def read(_: Any, saved: dict[str, Any]) -> dict[str, Any]:
            packed = self.implementation == "fused"
            entries, rest = read_checkpoint(self.rule, saved, self.param_groups, packed)
            loaded.update(entries)
            return rest

        def install(_: Any) -> None:
            self.state.update(loaded)

        with (
            self.register_load_state_dict_pre_hook(read),
            self.register_load_state_dict_post_hook(install, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_choice": tuple(self.engine.choice)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        choice = Choice(*state.pop("_choice", ()))
        super().__setstate__(state)
        if "engine" not in vars(self):
            self._start(choice)
        for group in self.param_groups:
            for key, value in self.defaults.items():
                if key in self.rule.defaults or key in self.rule.group_keys:
                    group.setdefault(key, value)
