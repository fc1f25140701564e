"""The stages of a matrix method, where ranks divide the matrices.

Each rank runs the kernels on its own elements of every parameter, and the glue on the
parameters that it owns. Only what passes between the two travels.
"""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..core.batch import Batch
from ..core.hashing import WORD
from ..core.job import Job
from ..core.placement import UNSHARDED
from ..core.scalars import Value, mapped_scalars, possible
from ..core.terms import HELD_BY, StateShape, Steps
from ..sharded.blocks import Blocks, own_blocks
from ..sharded.exchange import Exchange
from ..sharded.routing import Ranks, Swap
from ..stages.launch import Action, Kernels
from .small_states import load_state, store_small
from .stacked_stages import StackedStages, finished, local_shape, run_stage
from .stacks import Share, stack_for


class DealtStages(StackedStages):
    def is_dealt(self, job: Job) -> bool:
        has_work = _factor_keys(job.batch) or possible(job.scalars.uses_matrices)
        return bool(job.batch.is_dealt and has_work)

    def run_with(self, kernels: Kernels, job: Job, products: Any = None) -> Steps:
        if not self.is_dealt(job):
            return super().run_with(kernels, job, products)
        dealer = job.step.dealer
        ranks = dealer.ranks(job.placement)
        owners = [entry[HELD_BY][0] for entry in job.entries if HELD_BY in entry]
        blocks = own_blocks(job.rule, job.step.group, job.facts, ranks.sharding)
        if blocks and max(owners, default=-1) < 0:
            return self._run_blocks(kernels, job, blocks, products)
        if not _factor_keys(job.batch):
            shape = job.facts.shape
            owners = [dealer.owner(x, shape, ranks.count) for x in job.batch.positions]
        return _Deal(self, kernels, job, ranks, owners).steps(products)

    def _run_blocks(
        self, kernels: Kernels, job: Job, blocks: Blocks, products: Any
    ) -> Steps:
        rule, batch = job.rule, copy.copy(job.batch)
        if not blocks.rows:
            return
        layout = dict(
            zip(rule.states, rule.layout(blocks.group, blocks.facts), strict=True)
        )
        shapes = {
            info.key: tuple(map(int, layout[info]))
            for info in rule.states
            if info.key in _factor_keys(batch)
        }
        batch.facts, batch.small_shapes = blocks.facts, batch.small_shapes | shapes
        parts = {
            id(state): blocks.part(state).view(sizes)
            for key, sizes in shapes.items()
            for state in job.column(key)
        }
        local = job.adapted_to(
            [],
            batch=batch,
            facts=blocks.facts,
            scalars=rule.scalars(blocks.group, blocks.facts),
            tensors=[parts.get(id(x), x) for x in job.tensors],
            placement=UNSHARDED,
        )
        yield from super().run_with(kernels, local, products)


def _factor_keys(batch: Batch) -> list[str]:
    own = (info.key for info in batch.rule.small if info.shape is StateShape.OWN)
    return [key for key in own if key in batch.small_shapes]


def _is_stack(value: Value) -> bool:
    """Whether it has a value for each parameter."""
    return isinstance(value, Tensor) and value.ndim > 0


class _Deal:
    """One job. A rank that owns none of its parameters runs the glue on an empty stack,
    and so learns the shapes and dtypes of what it will be sent."""

    def __init__(
        self,
        stages: DealtStages,
        kernels: Kernels,
        job: Job,
        ranks: Ranks,
        owners: list[int],
    ) -> None:
        self.stages, self.kernels, self.job = stages, kernels, job
        self.ranks, self.owners = ranks, owners
        self.mine = [i for i, owner in enumerate(owners) if owner == ranks.rank]
        self.all, self.own = (stack_for(job.batch, len(x)) for x in (owners, self.mine))
        if job.rule.draws:
            self.own.place, self.own.streams = (self._own(job.place[0]), 0), []
        self._sent: dict[tuple[int, bool], tuple[Tensor, Tensor]] = {}
        """Values that several stages take travel once."""

    def steps(self, products: Any) -> Steps:
        job, count = self.job, len(self.owners)
        self.own.products = products
        tensors = [x for i, x in enumerate(job.tensors) if i % count in self.mine]
        own_job = job.adapted_to(
            [], tensors=tensors, sizes=[job.sizes[i] for i in self.mine]
        )
        small, everyone = job.rule.small, slice(None)
        is_factor = [info.shape is StateShape.OWN for info in small]
        old = [
            (
                load_state(own_job, info, self.own, everyone)
                if factor
                else load_state(job, info, self.all, everyone)
            )
            for info, factor in zip(small, is_factor, strict=True)
        ]
        given = [
            x if factor else self._own(x)
            for x, factor in zip(old, is_factor, strict=True)
        ]
        scalars = mapped_scalars(job.scalars, self._own)
        glue = self.stages.glue(scalars, self._launch, self.own, *given)
        new = (yield from self._with_totals(glue)) or ()
        # The other small states stay the same on every rank.
        changed = [
            None if factor or value is before else value
            for value, before, factor in zip(new, given, is_factor, strict=True)
        ]
        _, shared = yield from self._outward((), changed)
        store_small(
            job,
            self.all,
            everyone,
            old,
            [x if y is None else y for x, y in zip(old, shared, strict=True)],
        )
        if self.mine:
            factors = [
                x if factor else y
                for x, y, factor in zip(new, old, is_factor, strict=True)
            ]
            store_small(own_job, self.own, everyone, old, factors)

    def _own(self, value: Value) -> Value:
        if not _is_stack(value):
            return value
        value = value.expand(len(self.owners), *value.shape[1:])
        return torch.cat([value[i : i + 1] for i in self.mine] or [value[:0]])

    def _with_totals(self, glue: Steps) -> Steps:
        """Every rank adds up the shares of all parameters, as it does for any spec."""
        answer = None
        while True:
            try:
                request = glue.send(answer)
            except StopIteration as end:
                return end.value
            if isinstance(request, Share):
                _, shares = yield from self._outward((), request[1:])
                request = Share(request.site, *shares)
            answer = self._own((yield request))

    def _launch(
        self,
        index: int,
        scalars: Sequence[Value],
        inputs: Sequence[Tensor | None] = (),
        dims: Mapping[int, int] | None = None,
        narrow: Mapping[int, Value] | None = None,
        read: Mapping[int, Value] | None = None,
    ) -> Steps:
        """Of some outputs, `read` says whether the glue reads them in this step, and
        `narrow` whether it reads only their cast to bfloat16."""
        job = self.job
        inputs, arrived = yield from self._outward(inputs, scalars)
        scalars = self._at_own_elements(scalars, arrived)
        made = run_stage(
            self.kernels, job, self.stages.each[index], scalars, inputs, dims
        )
        values: list[Value] = [0.0] * len(made)
        reduced, routes = {}, []
        for place, (output, window) in enumerate(made):
            if output.action is not Action.KEEP:
                reduced[place] = output, window
            elif window and possible((read or {}).get(place, True)):
                parts = self.all.shaped(window.rows, local_shape(job))
                if narrow and narrow.get(place) is True:
                    parts = parts.to(torch.bfloat16)
                values[place] = self._room_for(parts)
                routes.append(self.ranks.inward(parts, values[place], self.owners))
        yield from self._travel(routes, job.batch.whole_sizes)
        totals = yield from finished(list(reduced.values()), job, self.all)
        for place, total in zip(reduced, totals, strict=True):
            values[place] = self._own(total)
        return values

    def _at_own_elements(
        self, sent: Sequence[Value], arrived: list[Value]
    ) -> list[Value]:
        """An owner's random streams start at a parameter's first element, and this
        rank's kernels at its shard's."""
        places = {id(x): place for place, x in enumerate(sent)}
        for words in self.own.streams or ():
            offsets = self.job.place[1]
            if isinstance(offsets, Tensor) and id(words[0]) in places:
                i, j = (places[id(word)] for word in words[:2])
                start = arrived[i].long() * 2**16 + arrived[j].long()
                start = (start.reshape(-1) + offsets) & WORD
                arrived[i], arrived[j] = map(
                    self.all.scalar, (start >> 16, start & 0xFFFF)
                )
        return arrived

    def _room_for(self, parts: Tensor) -> Tensor:
        if not self.ranks.groups:
            return self._own(parts)
        shape = self.job.facts.shape
        return self.own.shaped(parts.new_empty(len(self.mine), *shape), shape)

    def _outward(self, cut: Sequence[Value], uncut: Sequence[Value]) -> Steps:
        """The owners' values for all parameters: this rank's part of those in `cut`."""
        routes: list[list[Swap]] = []

        def arrived(value: Value, is_cut: bool) -> Value:
            if not _is_stack(value):
                return value
            if (id(value), is_cut) not in self._sent:
                sizes = value.shape[1:]
                wholes = value.expand(len(self.mine), *sizes)
                local = self.ranks.local_sizes(sizes) if is_cut else sizes
                parts = value.new_empty(len(self.owners), *local)
                for member, whole in zip(
                    () if self.ranks.groups else self.mine, wholes, strict=False
                ):
                    parts[member] = whole
                routes.append(self.ranks.outward(parts, wholes, self.owners, is_cut))
                self._sent[id(value), is_cut] = value, parts
            return self._sent[id(value), is_cut][1]

        found = [arrived(x, True) for x in cut], [arrived(x, False) for x in uncut]
        yield from self._travel(routes, ())
        return found

    def _travel(self, routes: list[list[Swap]], sizes: Sequence[int]) -> Steps:
        for swaps in zip(*routes, strict=True):
            yield Exchange((), swaps=swaps, gathered=sizes, ranks=self.ranks.count)
