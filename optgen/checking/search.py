"""Chooses the cases to run: by trying them on the reference, and keeping each that does
something that those before it have not."""

import dataclasses
import functools
import itertools
import math
import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import torch

from optgen.checking import variations
from optgen.checking.admission import Admission
from optgen.checking.cases import SHAPES, STEPS, Case, Data, Settings, Shape
from optgen.checking.coverage import TWO_SIDED, Event, Goals, is_exhausted
from optgen.checking.recording import Recording
from optgen.checking.reference import Misfit
from optgen.checking.reference_terms import Site, Term
from optgen.checking.roles import DATA, SIZE, TIME
from optgen.checking.settings import Space
from optgen.errors import SpecError, SpecWarning, described
from optgen.language.printing import expression_text
from optgen.language.program import Check, Program

_ALL_SHAPES = (*SHAPES, (6, 6))
"""Two alike, so that they are stacked."""
_FEW_SHAPES = ((5, 5), (7,), (3, 7), (6, 2, 2))
_LARGE_SHAPES = ((257, 259), (70001,), (3, 3))
"""Past the sizes at which implementations pack small tensors, or use threads."""
_LARGE_MATRICES = ((64, 64), (56, 72), (72, 56))
_LARGE = 100_000
"""Elements in a case."""
_EFFORT = 300_000
"""Terms that may be evaluated in looking for what is still missing: a few seconds."""
_FOR_A_MISFIT = (
    "If the spec is not for that shape, say so with an assert, or use --shape"
)


@dataclass(frozen=True)
class Request:
    """What the user has asked for."""

    shapes: Sequence[Shape] = ()
    pinned: Settings = field(default_factory=dict)
    keywords: Settings = field(default_factory=dict)
    """Further arguments of the constructor, which the equations do not see."""
    steps: int | None = None
    samples: int = 3
    seed: int = 0
    foreign: bool = False
    """Whether the cases are for a class whose states and step counts are its own."""


class Search:
    """Its cases start with the defaults, and then with the loud settings."""

    def __init__(self, program: Program, request: Request) -> None:
        self.program, self.request = program, request
        self.admission = Admission(program, request.shapes)
        self.goals, self.roles = Goals(program), self.admission.roles
        self.space = self._space()
        self.events: set[Event] = set()
        self._kept: list[tuple[Case, set[Event]]] = []
        self._numbers: dict[str, set[tuple[Site, float]]] = {}
        self._tried: set[str] = set()
        self._taken: set[str] = set()
        self._edited: set[str] = set()
        self._effort = 0.0
        self._term_count = sum(1 for _ in self.roles.terms)
        self._base = self._case(self.space.loud(), _FEW_SHAPES, 5)
        self._survey()
        self._pursue()
        self._add_the_rest()

    def cases(self) -> list[Case]:
        """The cases, with the number of steps that was asked for."""
        steps, found = self.request.steps, []
        for case, _ in self._kept:
            late = [count for count in case.counts if count > STEPS]
            counts = [*range(1, steps + 1), *late] if steps else case.counts
            if not self.request.shapes and sum(map(math.prod, case.shapes)) > _LARGE:
                counts = case.counts  # It is there for its size, and each step is kept.
            if self.request.foreign:
                counts = list(range(1, max(counts) + 1))
            whole = case.with_counts(counts)
            found.append(
                self._with_edits(whole) if repr(case) in self._edited else whole
            )
        return found

    def unreached(self) -> list[SpecWarning]:
        events = self.events
        if self.request.steps and self.request.steps < STEPS:
            runs = (
                Recording(self.program, case, torch.float64) for case in self.cases()
            )
            events = set().union(*(run.events(only_finite=False) for run in runs))
        return self.goals.missed(events)

    def usual_settings(self) -> list[Settings]:
        """The defaults, and each switch alone."""
        defaults = self._base.but(settings=self.space.defaults)
        cases = (defaults, *variations.switched(defaults, self.space))
        return [self.space.changed(case.settings) for case in cases]

    def _space(self) -> Space:
        admission, pinned = self.admission, self.request.pinned
        admission.find_opening(Space(self.program, admission.allows, pinned).defaults)
        space = Space(self.program, admission.allows, pinned)
        if not admission.allows(space.defaults):
            shape = (self.request.shapes or SHAPES)[0]
            failed = admission.failed(space.defaults)(shape)
            assert failed is not None
            settings = described(space.changed(space.defaults)) or "the defaults"
            remedy = f"with {settings}; choose settings with --set"
            if SIZE in self.roles.sources(self.roles.terms[failed]):
                remedy = f"for {shape} or any other shape that was tried; choose some with --shape"
            need = "as many values as names"
            if isinstance(failed, Check):
                need = expression_text(failed.test)
            raise SpecError(
                f"{self.program.name} needs {need} (line "
                f"{failed.position.line}), which does not hold {remedy}",
                self.program.position,
            )
        return space

    def _case(
        self, settings: Settings, shapes: Sequence[Shape], steps: int, seed: int = 0
    ) -> Case:
        foreign, own = self.request.foreign, list(self.request.shapes)
        if own:  # Each several times, as parameters differ in the size of their values.
            is_large = sum(map(math.prod, own)) > _LARGE
            shapes = own * (1 if is_large else math.ceil(len(shapes) / len(own)))
        elif foreign:  # Few classes are written for a parameter with no dimensions.
            shapes = [shape for shape in shapes if shape]
        opening = self.admission.opening
        others = [m.name for m in self.program.methods if m.name not in opening]
        # Each method comes twice, as the second call often takes another arm.
        methods = [name for name in (*others, *opening) for _ in range(2)]
        return Case(
            settings,
            shapes,
            [*opening, *range(1, steps + 1), *methods],
            Data(10 * self.request.seed + seed, sparse=self.admission.sparse_only),
            gaps=not foreign,
        )

    def _survey(self) -> None:
        """The defaults, and then the loud settings with each change alone."""
        space, base = self.space, self._base
        self._try(self._case(space.defaults, _ALL_SHAPES, STEPS), keep=True)
        self.events = set()  # The defaults may hide small terms, so all is done again.
        self._try(self._case(base.settings, _ALL_SHAPES, STEPS, seed=1), keep=True)
        self._try(base, keep=True)
        self._try_all(variations.switched(base, space))
        self._switch_again(3)
        usual = self._small(self._kept[0][0])
        if self.goals.missed(self.events):
            # An arm that only the defaults reach needs loud numbers too.
            mixed = usual.but(settings=space.loud_where_untested())
            self._try_all([mixed, *variations.switched(mixed, space)])
        self._try_all(variations.switched(usual, space))
        zeros, *others = self._with_other_data(base)
        self._try(zeros, keep=True)
        self._try_all(others)
        self._try_all(variations.with_one_number_zero(zeros, space))
        self._try_all(variations.at_edges(base, space, self.roles.tested))
        sized: set[Site] = set()
        for case, events in self._kept[1:]:
            small = base.but(settings=case.settings)
            self._try_all(self._later(small))
            sites = {term.site for term in self._open(SIZE, again=False)}
            if sites & {event.site for event in events} - sized:
                sized.update(event.site for event in events)
                self._try_all(self._in_other_shapes(small))

    def _pursue(self) -> None:
        """Changes what each test that has shown only one side depends on."""
        start, enough = len(self._kept), self._effort + _EFFORT
        for candidate in itertools.chain(self._aimed(), self._at_random()):
            if self._effort > enough or not self.goals.missed(self.events):
                break
            self._try(candidate)
        self._switch_again(start)

    def _add_the_rest(self) -> None:
        """Cases for faults of the code that no equation points to."""
        request, loud = self.request, self._base.settings
        if "maximize" in self.space.free:
            self._try(self._base.but(settings=loud | {"maximize": True}), keep=True)
        if any(term.op == "isfinite" for term in self.roles.terms):
            for steps in ((1, 3, 4), (2,)):
                data = dataclasses.replace(self._base.data, nonfinite_steps=steps)
                self._try(self._base.but(data=data), keep=True)
        shared = (s for s in self.program.stored if not s.is_mode)
        if not any(getattr(s.declared, "over", None) == "optimizer" for s in shared):
            second = self.space.for_second_group()
            self._try(self._base.but(second=second), keep=True)
        for settings in self.space.combinations(loud, request.samples, request.seed):
            self._try(self._case(settings, _FEW_SHAPES, 5, seed=2), keep=True)
        if not request.shapes:
            large = (
                (_LARGE_MATRICES, 6) if self.roles.has_matrices else (_LARGE_SHAPES, 2)
            )
            self._try(self._case(loud, *large).but(gaps=False), keep=True)

    def _switch_again(self, start: int) -> None:
        enough = self._effort + _EFFORT / 2
        for case, _ in self._kept[start:]:
            if self._effort < enough:
                self._try_all(variations.switched(self._small(case), self.space))

    def _small(self, case: Case) -> Case:
        """`case` on fewer parameters, if it has the whole usual set."""
        is_whole = len(case.shapes) > len(_FEW_SHAPES) and not self.request.shapes
        return case.but(shapes=self._base.shapes) if is_whole else case

    def _aimed(self) -> Iterator[Case]:
        done: set[tuple[int, Site]] = set()
        while pending := [
            (index, site, test)
            for site, test in self.goals.one_sided(self.events)
            for index in reversed(range(len(self._kept)))
            if (index, site) not in done
            and any(event.site == site for event in self._kept[index][1])
        ]:
            # The test that has had the fewest turns, from the newest case that reaches it.
            index, site, test = min(
                pending, key=lambda x: sum(s == x[1] for _, s in done)
            )
            done.add((index, site))
            case = self._small(self._kept[index][0])
            for candidate in self._neighbours(case, self.roles.sources(test)):
                yield candidate
                if (site, test) not in self.goals.one_sided(self.events):
                    break

    def _at_random(self) -> Iterator[Case]:
        """Several changes at once, for what depends on tensors."""
        chance = random.Random(self.request.seed)
        tests = [test for _, test in self.goals.one_sided(self.events)]
        if tests and not any(DATA in self.roles.sources(test) for test in tests):
            return
        for seed in itertools.count(3):
            case = self._small(chance.choice(self._kept)[0])
            for _ in range(chance.randint(2, 4)):
                neighbours = list(self._neighbours(case, {DATA}))
                self._effort += 50 * len(neighbours)
                case = chance.choice(neighbours)
            yield case.but(data=dataclasses.replace(case.data, seed=seed))

    def _neighbours(self, case: Case, sources: set[str]) -> Iterator[Case]:
        names = set(self.space.free) if DATA in sources else sources
        if DATA in sources:
            yield from self._with_other_data(case)
        yield from variations.switched(case, self.space, names)
        if sources & {TIME, DATA}:
            yield from self._later(case, again=TIME in sources)
        if sources & {SIZE, DATA}:
            yield from self._in_other_shapes(case, again=SIZE in sources)
        yield from variations.at_edges(case, self.space, names)

    def _with_other_data(self, case: Case) -> Iterator[Case]:
        may_be_sparse = self.program.conventions.sparse == "also"
        return variations.with_other_data(case, may_be_sparse)

    def _open(self, source: str, again: bool) -> list[Term]:
        """The tests on the step count, or on sizes, that have more outcomes to show.
        With `again`, also those that have shown them all, under other settings."""
        return [
            term
            for term in self.roles.terms
            if term.op in TWO_SIDED
            and Event(term.site[:1], "statement", "ran") in self.events
            and (again or not is_exhausted(term, self.events))
            and source in self.roles.sources(term)
        ]

    def _marks(self, case: Case, source: str, again: bool) -> set[int]:
        tests = self._open(source, again)
        inside = {each.site: each for term in tests for each in term.walk()}
        numbers = {
            number
            for site, number in self._numbers.get(repr(case.settings), ())
            if site in inside and source not in self.roles.sources(inside[site])
        }
        if again:  # For a period with an offset.
            numbers |= {a + b for a in numbers for b in numbers}
        return variations.marks(numbers, source)

    def _later(self, case: Case, again: bool = False) -> Iterator[Case]:
        if self._open(TIME, again):
            counts = self._marks(case, TIME, again)
            yield from variations.later(case, counts, not self.request.foreign)

    def _in_other_shapes(self, case: Case, again: bool = False) -> Iterator[Case]:
        if self._open(SIZE, again) and not self.request.shapes:
            # A size is passed over once those before it have shown all that it would.
            marks = functools.partial(self._marks, case, SIZE, again)
            sizes = (size for size in sorted(marks()) if size in marks())
            yield from variations.in_other_shapes(case, sizes, self.roles.has_matrices)

    def _with_edits(self, case: Case) -> Case:
        edits, last = self.space.edits(case.settings), max(case.counts)
        more = range(last + 1, last + 1 + len(edits))
        return case.with_counts([*case.counts, *more]).but(edits=edits)

    def _try_all(self, cases: Iterable[Case]) -> None:
        for case in cases:
            self._try(case)

    def _try(self, case: Case, keep: bool = False) -> None:
        """With `keep`, the case is taken even if it does nothing new."""
        is_known = repr(case) in (self._taken if keep else self._tried)
        # This much effort is spent only where the user's shapes are very large.
        is_too_late = self._effort > 10 * _EFFORT and not keep
        if is_known or is_too_late or not self.admission.allows(case.settings):
            return
        self._tried.add(repr(case))
        shapes = self.admission.shapes(case.settings, case.shapes, case.data.sparse)
        recording = self._recorded(case.but(shapes=shapes))
        if recording is None:
            return
        events = recording.events(only_finite=not keep)
        numbers = self._numbers.setdefault(repr(case.settings), set())
        numbers.update(recording.watcher.numbers)
        if keep or not events <= self.events:
            self._taken.add(repr(case))
            self._kept.append((recording.case, events))
            self.events |= events
            self._try_edits(recording.case)

    def _try_edits(self, case: Case) -> None:
        """A foreign class may read its hyperparameters only once, and so gets none."""
        edited = self._with_edits(case)
        is_small = case.shapes == self._small(case).shapes and len(case.counts) > 3
        if self.request.foreign or not (edited.edits and is_small and self._kept[2:]):
            return
        recording = self._recorded(edited)
        if recording and not (events := recording.events()) <= self.events:
            self._edited.add(repr(case))
            self.events |= events

    def _recorded(self, case: Case) -> Recording | None:
        """Shapes that misfit only under counts of our own choosing are left out."""
        space = self.space
        while case.shapes:
            weight = sum(1 + math.prod(shape) / 5000 for shape in case.shapes)
            self._effort += len(case.calls) * weight * (self._term_count + 60)
            try:
                return Recording(self.program, case, torch.float64)
            except Misfit as misfit:
                counts = {n: space.defaults[n] for n in space.free if space.is_count(n)}
                usual = case.settings | counts
                if usual == case.settings:
                    raise ValueError(f"{misfit}. {_FOR_A_MISFIT}") from None
                if not self.admission.failed(usual)(misfit.shape):
                    self._recorded(case.but(settings=usual, shapes=[misfit.shape]))
                case = case.but(shapes=[s for s in case.shapes if s != misfit.shape])
        return None
