"""Settings that an optimizer class takes, for sweeps."""

from optgen.checking.admission import accepted_shapes
from optgen.checking.cases import SHAPES, Settings
from optgen.checking.settings import Space
from optgen.ir.algorithm import Algorithm


def _space(algorithm: Algorithm, cls: type) -> Space:
    def allowed(settings: Settings) -> bool:
        return any(accepted_shapes(cls, settings, [shape]) for shape in SHAPES)

    return Space(algorithm.program, allowed, {})


def required_settings(algorithm: Algorithm, cls: type) -> Settings:
    """Values that the asserts allow, for the hyperparameters that have no default."""
    space = _space(algorithm, cls)
    return space.changed(space.defaults)


def configurations(
    algorithm: Algorithm, cls: type, combinations: int = 3, seed: int = 0
) -> list[Settings]:
    """The defaults, each switch alone, and a seeded sample of combinations."""
    space = _space(algorithm, cls)
    alone = (
        space.turned(space.defaults, each) for each in space.switches(space.defaults)
    )
    mixed = space.combinations(space.defaults, combinations, seed)
    return [
        space.changed(each) for each in (space.defaults, *filter(None, alone), *mixed)
    ]
