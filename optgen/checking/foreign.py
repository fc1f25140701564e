"""An optimizer class that optgen may know nothing about: how to import it and to call it."""

import importlib.util
import inspect
import os
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch

from optgen.checking.admission import Admission
from optgen.checking.agreement import Make
from optgen.checking.cases import SHAPES, Case, Settings
from optgen.checking.search import Request
from optgen.checking.settings import Space
from optgen.errors import OptgenError, suggestion
from optgen.language.program import REQUIRED, Program


def import_class(dotted: str) -> Callable[..., Any]:
    """The class of that name, from the current folder or an installed package."""
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    importlib.invalidate_caches()
    first, *rest = dotted.replace(":", ".").split(".")
    if not rest or not all(map(str.isidentifier, (first, *rest))):
        raise OptgenError(
            f"--against takes a dotted name such as torch.optim.AdamW, not {dotted!r}"
        )
    try:
        found: Any = importlib.import_module(first)
        for name in rest:
            if not hasattr(found, name) and hasattr(found, "__path__"):
                if importlib.util.find_spec(f"{found.__name__}.{name}"):
                    importlib.import_module(f"{found.__name__}.{name}")
            if not hasattr(found, name):
                raise OptgenError(
                    f"{found.__name__} has no `{name}`{suggestion(name, dir(found))}"
                )
            found = getattr(found, name)
    except OptgenError:
        raise
    except (Exception, SystemExit) as error:
        raise OptgenError(
            f"cannot import {dotted}: {type(error).__name__}: {error}"
        ) from None
    if not callable(found) or hasattr(found, "patched"):
        raise OptgenError(f"{dotted} is not an optimizer class")
    cls: Callable[..., Any] = found
    return cls


class Foreign:
    """Attributes are what the class's signature, and one optimizer made of it, show.

    Attributes:
        lacking: For each hyperparameter that it has no use for, the spec's default.
        notes: What the user should know about that.
    """

    def __init__(self, cls: Any, program: Program, request: Request) -> None:
        self.cls, self.keywords = cls, request.keywords
        self.notes: list[str] = []
        admission = Admission(program, request.shapes)
        space = Space(program, admission.allows, request.pinned)
        parameters = self._parameters()
        takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        self._unknown = set(space.declared) - set(parameters)
        used = set(parameters)
        if takes_any:  # It is given them all, and those that it keeps count as used.
            self._unknown &= {"maximize"}
            shapes = admission.shapes(
                space.defaults, request.shapes or SHAPES[:1], False
            )
            used |= self._kept(Case(space.defaults, shapes))
            self._unknown -= used
        self.lacking = {n: x for n, x in space.declared.items() if n not in used}
        for name, default in self.lacking.items():
            if name in self._unknown and (
                name in request.pinned or default is REQUIRED
            ):
                raise OptgenError(f"{cls.__name__} takes no `{name}`")
        self.lacking = {name: space.defaults[name] for name in self.lacking}
        self._describe(space.declared, parameters)

    def _parameters(self) -> Mapping[str, inspect.Parameter]:
        try:
            return inspect.signature(self.cls).parameters
        except ValueError:
            return inspect.signature(lambda **keywords: None).parameters

    def _describe(self, declared: Settings, parameters: Mapping[str, Any]) -> None:
        if names := [f"`{name}`" for name in self.lacking if name != "maximize"]:
            self.notes.append(
                f"the class takes no {', '.join(names)}, so the spec keeps its default"
            )
        other = [
            f"{name}={parameters[name].default!r}"
            for name, default in declared.items()
            if name in parameters
            and REQUIRED not in (default, parameters[name].default)
            and parameters[name].default != default
        ]
        if other:
            self.notes.append(f"the class has other defaults: {', '.join(other)}")

    def _kept(self, case: Case) -> set[str]:
        """The names of its attributes, and the keys of its groups."""
        try:
            optimizer = self._trial(case.but(two_groups=False))
        except Exception:  # `suited` reports it.
            return set()
        groups = getattr(optimizer, "param_groups", [{}])
        return {*getattr(optimizer, "__dict__", ()), *groups[0]}

    def _trial(self, case: Case) -> Any:
        params = [x.float().requires_grad_() for x in case.weights()]
        return self.maker(case)(case.grouped(params))

    def maker(self, case: Case, **more: Any) -> Make:
        settings = {k: x for k, x in case.settings.items() if k not in self._unknown}

        def make(params: list[Any]) -> Any:
            optimizer = self.cls(params, **settings | self.keywords | more)
            if "train" not in case.calls[:1] and hasattr(optimizer, "train"):
                optimizer.train()
            return optimizer

        return make

    def suited(self, cases: list[Case]) -> list[Case]:
        """The cases that the class accepts, without what it has no means for."""
        has_groups = isinstance(self.cls, type) and issubclass(
            self.cls, torch.optim.Optimizer
        )
        suited: list[Case] = []
        refusals = []
        for case in cases:
            case = case.but(two_groups=has_groups)
            try:
                optimizer = self._trial(case)
            except Exception as error:
                refusals.append(f"{case.description} ({type(error).__name__}: {error})")
                if not suited:
                    message = f"{self.cls.__name__} cannot be made with {refusals[0]}"
                    raise OptgenError(message) from None
                continue
            keys = getattr(optimizer, "param_groups", [{}])[0]
            calls = [
                x for x in case.calls if isinstance(x, int) or hasattr(optimizer, x)
            ]
            second = {name: x for name, x in case.second.items() if name in keys}
            scheduled = type(keys.get("lr")) in (int, float)
            suited.append(case.but(calls=calls, second=second, scheduled=scheduled))
        if refusals:
            self.notes.append(
                f"the class refuses {len(refusals)} of {len(cases)} cases, such as {refusals[0]}"
            )
        return suited
