"""An optimizer that runs a spec's own text as Python, on float64 tensors.

It is written from docs/language.md and uses nothing of optgen's reader, so it checks
that too. Only the hash behind random numbers is the reference's.
Hyperparameters that decide which states exist must not change between steps,
and all parameters must come to the same reductions with `over` in the same order.
"""

import functools
import inspect

import torch

from optgen import Input, Shared, State
from optgen.checking.reference_draws import drawn
from tests.compiler import python_names as names
from tests.compiler.python_text import (
    Translator,
    assigned_names,
    definition_of,
    statement,
)


class _Unanswered(Exception):
    """A run has come to a reduction over parameters, whose value is not yet known."""

    def __init__(self, name, scope, share):
        self.name, self.scope, self.share = name, scope, share


def _arguments(function):
    return inspect.signature(function).parameters


def _by_name(function, values):
    return function(**{name: values[name] for name in _arguments(function)})


def _fitted(value, shape):
    value = names.tensor(value).double()
    return value.expand(torch.broadcast_shapes(value.shape, shape)).reshape(shape)


class PythonOracle(torch.optim.Optimizer):
    """`state` has every state that can be made, also those that the settings leave idle."""

    def __init__(self, spec, params, **hyperparameters):
        functions = [spec.source.function, *(p.source.function for p in spec.patches)]
        self.p, self.g, self.t = list(_arguments(functions[0]))[:3]
        self.passed = {}
        self.states, self.shareds, defaults = {}, {}, {"maximize": False}
        for function in functions:
            for name, argument in _arguments(function).items():
                if argument.kind is argument.KEYWORD_ONLY:
                    defaults[name] = argument.default
                elif isinstance(argument.default, State):
                    self.states[name] = argument.default
                elif isinstance(argument.default, Shared):
                    self.shareds[name] = argument.default
                elif isinstance(argument.default, Input):
                    self.passed[name] = argument.default.key
        super().__init__(params, defaults | hyperparameters)

        running = {
            name: functools.partial(self._reduction, name)
            for name in ("sum", "mean", "norm", "amax", "amin")
        }
        running |= {x: functools.partial(self._drawn, x) for x in ("rand", "randn")}
        running["first"] = lambda name: self._given[self.t] == 1
        running["_fitted"] = lambda name, x: _fitted(x, self._given[name].shape)
        running["_patch"] = self._patch
        self.translator = Translator(running)
        self._replaced = [name for patch in spec.patches for name in patch.replaces]
        equations = functools.partial(
            self.translator.equations, stored={self.p, *self.states}
        )
        self._equations = equations(functions[0], definition=self._patched(spec))
        self._patches = [equations(function) for function in functions[1:]]
        self._methods = {f.__name__: equations(f) for f in spec.conventions.methods}
        self.shared = {
            self._key(shared, group): self._constant(shared.init, self.defaults)
            for shared in self.shareds.values()
            for group in self.param_groups
        }

    def _key(self, shared, group):
        index = [each is group for each in self.param_groups].index(True)
        return (
            f"{shared.key} of group {index}" if shared.over == "group" else shared.key
        )

    def _drawn(self, name, call, sizes, key=None):
        key = self._given[self.t] if key is None else key
        seed, position = torch.initial_seed(), self._given["<position>"]
        return drawn(name, sizes, seed, position, call, key)

    def _patched(self, spec):
        """The spec's text, with a call of each patch in its place."""
        definition, calls = definition_of(spec.source.function), []
        body = definition.body
        for index, patch in enumerate(spec.patches):
            function = patch.source.function
            changed = assigned_names(definition_of(function)) & set(
                _arguments(function)
            )
            changed = sorted(changed)
            setting = [
                place
                for place, line in enumerate(body, 1)
                if patch.after in assigned_names(line)
            ]
            place = 0 if patch.after == self.g else setting[-1]
            while place < len(body) and body[place] in calls:
                place += 1
            targets = ", ".join(changed)
            calls.append(
                statement(f"[{targets}] = _patch({index}, _locals(), {changed})")
            )
            body.insert(place, calls[-1])
        return definition

    def _patch(self, index, base, changed):
        replaced = {name: self._given[name] for name in self._replaced}
        values = _by_name(
            self._patches[index], self._given | self._own | base | replaced
        )
        self._own |= {name: values[name] for name in changed if name not in base}
        return [values[name] for name in changed]

    def _constant(self, value, given):
        return (
            _by_name(self.translator.value(value), given) if callable(value) else value
        )

    def _reduction(self, name, x, dim=None, *, over=None):
        if over is None:
            return names.reduced(name, x, dim)
        if (answer := next(self._answers, None)) is None:
            raise _Unanswered(name, over, names.tensor(x).flatten())
        return answer

    def _allocated(self, state, given):
        if state.per_dim and "dim" not in given:
            dims = names.OPTGEN["dims"](given[self.p])
            return [self._allocated(state, given | {"dim": dim}) for dim in dims]
        shape = list(given[self.p].shape)
        if callable(state.shape):
            try:
                shape = [int(size) for size in self._constant(state.shape, given)]
            except TypeError:  # A size is None, so the settings have no use for it.
                return None
        elif state.shape == "scalar":
            shape = []
        elif state.shape == "row" and shape:
            shape[-1] = 1
        elif state.shape == "column" and len(shape) > 1:
            shape[-2] = 1
        return _fitted(self._constant(state.init, given), shape).clone()

    def _known(self, p, group):
        """All that a function may take by name."""
        entry = self.state[p]
        return (
            {name: group[name] for name in self.defaults}
            | {n: self.shared[self._key(x, group)] for n, x in self.shareds.items()}
            | {name: entry.get(state.key) for name, state in self.states.items()}
            | {self.p: p.clone(), "<group>": group}
        )

    def _inputs(self, p, group, inputs):
        entry = self.state[p]
        entry["step"] = entry.get("step", 0) + 1
        given = self._known(p, group)
        given[self.g] = -p.grad if group["maximize"] else p.grad
        given[self.t] = entry["step"]
        everyone = (q for each in self.param_groups for q in each["params"])
        given["<position>"] = position = [q is p for q in everyone].index(True)
        for name, key in self.passed.items():
            value = inputs.get(key)
            given[name] = value[position] if isinstance(value, list) else value
        if entry["step"] == 1:
            given |= {n: self._allocated(s, given) for n, s in self.states.items()}
        return given

    def _run(self, given, answers):
        """The last values of all names, or the reduction that stopped the run."""
        self._given, self._answers, self._own = given, iter(answers), {}
        try:
            values = _by_name(self._equations, given | dict.fromkeys(self._replaced, 0))
        except _Unanswered as question:
            return question
        return given | values | self._own

    def _keep(self, p, values):
        p.copy_(values[self.p])
        self.state[p] |= {s.key: values[name] for name, s in self.states.items()}
        for name, state in self.states.items():
            parts = enumerate(values[name] if state.per_dim else ())
            self.state[p] |= {f"{state.key}_{dim}": part for dim, part in parts}
        self._keep_shared(values)

    def _keep_shared(self, values):
        group = values["<group>"]
        self.shared |= {self._key(s, group): values[n] for n, s in self.shareds.items()}

    def step(self, **inputs):
        """Starts all parameters again after each reduction over them, with its value."""
        members = [
            (p, index, self._inputs(p, group, inputs), [])
            for index, group in enumerate(self.param_groups)
            for p in group["params"]
            if p.grad is not None
        ]
        while True:
            results = [self._run(given, answers) for *_, given, answers in members]
            if not any(isinstance(result, _Unanswered) for result in results):
                break
            for (_, group, _, answers), asked in zip(members, results, strict=True):
                shares = [
                    other.share
                    for (_, index, *_), other in zip(members, results, strict=True)
                    if asked.scope != "group" or index == group
                ]
                answers.append(names.reduced(asked.name, torch.cat(shares)))
        for (p, *_), values in zip(members, results, strict=True):
            self._keep(p, values)

    def call(self, name):
        """Runs a method. Before a parameter's first step, only the modes change."""
        members = [
            (p, self._known(p, group))
            for group in self.param_groups
            for p in group["params"]
        ]
        for p, given in members:
            if not self.state[p]:
                given |= dict.fromkeys(self.states, given[self.p])
            self._given = given
            values = given | _by_name(self._methods[name], given)
            if self.state[p]:
                self._keep(p, values)
            else:
                self._keep_shared(values)
