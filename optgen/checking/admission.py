"""Which settings and shapes a spec's asserts allow."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

import torch

from optgen.checking.cases import SHAPES, Settings, Shape
from optgen.checking.reference import Reference
from optgen.checking.roles import SIZE, Roles
from optgen.language.program import Check, Equation, Program

_MOST_ELEMENTS = 1 << 21
_LONGEST_SIDE_OF_A_MATRIX = 1100


def shapes_around(size: int, has_matrices: bool) -> Iterator[Shape]:
    """Shapes that have `size` as a side, as their number of elements or as their rank."""
    root = math.isqrt(size)
    shapes = [
        (size, 3),
        (3, size),
        (size,),
        (size, size),
        (root + 1, root + 1),
        (2, size, 3),
    ]
    if size <= 8:
        shapes.append(tuple(2 + index % 2 for index in range(size)))
    for shape in shapes:
        is_long = max(shape) > _LONGEST_SIDE_OF_A_MATRIX or math.prod(shape) > 1 << 17
        if math.prod(shape) <= _MOST_ELEMENTS and not (has_matrices and is_long):
            yield shape


def accepted_shapes(
    cls: type, settings: Settings, shapes: Sequence[Shape] = SHAPES
) -> list[Shape]:
    """Those of `shapes` that a built class's constructor takes, with these settings."""
    accepted = []
    for shape in shapes:
        with suppress(ValueError, TypeError):
            cls([torch.zeros(shape)], **settings)
            accepted.append(shape)
    return accepted


class Admission:
    """Asks the reference. If the user gives `own_shapes`, no others are tried.

    Attributes:
        opening: The methods to call before the first step.
    """

    def __init__(self, program: Program, own_shapes: Sequence[Shape] = ()) -> None:
        self.program, self.own_shapes, self.roles = program, own_shapes, Roles(program)
        self.sparse_only = program.conventions.sparse == "only"
        self.opening = [
            method.name for method in program.methods if method.name == "train"
        ]

    def failed(self, settings: Settings) -> Callable[..., Check | Equation | None]:
        """Gives the first assert that does not hold for a shape, dense or `sparse`."""
        reference = Reference(self.program, [torch.zeros(())], **settings)
        for name in self.opening:
            reference.call(name)
        return lambda shape, sparse=self.sparse_only: reference.failed_assert(
            shape, sparse
        )

    def find_opening(self, settings: Settings) -> None:
        """Looks for a method that sets the mode in which the spec takes steps."""
        usual = self.opening
        for opening in (usual, *([method.name] for method in self.program.methods)):
            self.opening = opening
            if self.allows(settings):
                return
        self.opening = usual

    def _candidates(self, settings: Settings) -> Iterator[Shape]:
        """The usual shapes, then ones made of the numbers that an assert may ask for."""
        yield from self.own_shapes or SHAPES
        if self.own_shapes:
            return
        whole = (x for x in settings.values() if type(x) is int)
        numbers = (*self.roles.constants, *whole)
        sizes = sorted({int(x) for x in numbers if 1 < x < _MOST_ELEMENTS})
        for size in sizes:
            if size <= 128:
                yield from ((size, size), (2 * size, size), (size, 2 * size))
            for each in (size, size + 1, 2 * size):
                yield from shapes_around(each, self.roles.has_matrices)
        if sizes:
            yield from shapes_around(math.lcm(*sizes), self.roles.has_matrices)

    def allows(self, settings: Settings) -> bool:
        """Whether there is a shape on which these settings may step."""
        failed_on = self.failed(settings)
        for shape in self._candidates(settings):
            try:
                failed = failed_on(shape)
            except (TypeError, ValueError):  # A tuple for a number, or the like.
                return False
            if not failed or SIZE not in self.roles.sources(self.roles.terms[failed]):
                return not failed
        return False

    def shapes(
        self, settings: Settings, wanted: Sequence[Shape], sparse: bool
    ) -> list[Shape]:
        """Those of `wanted` that are allowed, and others where that leaves too few."""
        failed_on = self.failed(settings)
        found = [shape for shape in wanted if not failed_on(shape, sparse)]
        for shape in self._candidates(settings):
            if len(found) >= min(3, len(wanted)):
                break
            if shape not in found and not failed_on(shape, sparse):
                found.append(shape)
        return found
