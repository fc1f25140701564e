"""What a spec declares besides its equations."""

import keyword
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any

from optgen.errors import SpecError, without_our_frames
from optgen.language.source import Source

if TYPE_CHECKING:

    class _InEquations(Any):  # type: ignore[misc]
        """Within a spec, an argument with such a default is a tensor or a number."""

else:
    _InEquations = object


def _require(value: Any, what: str, allowed: tuple[Any, ...]) -> None:
    if value not in allowed:
        options = ", ".join(map(repr, allowed))
        raise SpecError(f"{what} must be one of {options}, not {value!r}")


def _check_start(key: Any, init: Any) -> None:
    if not isinstance(key, str) or not key:
        raise SpecError(f"a state's key must be a non-empty string, not {key!r}")
    if not (callable(init) or isinstance(init, int | float)):
        raise SpecError(f"`init` must be a number or a lambda, not {init!r}")


@dataclass(frozen=True)
class State(_InEquations):
    """A tensor kept under `key` in `optimizer.state[p]`.

    Args:
        init: Its first value: a number, or a lambda of the spec's arguments.
        shape: None for the parameter's; "scalar"; "row" or "column" for the
            parameter's with the last, or last but one, size set to 1; or a lambda
            that gives a tuple of sizes.
        dtype: None for the parameter's; "float32" for at least that; "float64";
            "default" for `torch.get_default_dtype()`.
        keepdim: False stores a row or column state without its size of 1.
        exact: Keeps it out of a blanket `state_dtype`, as a copy of the weights needs.
        argument: The name of its list in the functional form.
        per_dim: Makes it a part for each dimension of the parameter, under the keys
            `key_0`, `key_1` and so on. Its lambdas may take `dim`.
    """

    key: str
    init: Any = 0
    _: KW_ONLY
    shape: Any = None
    dtype: str | None = None
    keepdim: bool = True
    exact: bool = False
    argument: str | None = None
    per_dim: bool = False

    @without_our_frames
    def __post_init__(self) -> None:
        _check_start(self.key, self.init)
        if not callable(self.shape):
            _require(
                self.shape,
                "`shape`, unless a lambda,",
                (None, "scalar", "row", "column"),
            )
        _require(self.dtype, "`dtype`", (None, "float32", "float64", "default"))
        if not self.keepdim and self.shape not in ("row", "column"):
            raise SpecError("`keepdim=False` is for row and column states")
        if self.argument is not None and not str(self.argument).isidentifier():
            raise SpecError(f"`argument` must be a name, not {self.argument!r}")


@dataclass(frozen=True)
class Shared(_InEquations):
    """One number for the whole optimizer, kept under `key` in every group; or with
    `over="group"`, one for each group.

    With `init=True` or `False` it is a mode, which only methods may set.
    """

    key: str
    init: Any = 0
    _: KW_ONLY
    over: str = "optimizer"

    @without_our_frames
    def __post_init__(self) -> None:
        _check_start(self.key, self.init)
        _require(self.over, "`over`", ("optimizer", "group"))
        if isinstance(self.init, bool) and self.over == "group":
            raise SpecError(
                "a mode holds for the whole optimizer, so it takes no `over`"
            )


@dataclass(frozen=True)
class Input(_InEquations):
    """A value that is passed to `step` as the keyword `key`, and is only read.

    Args:
        shape: None for a tensor like each parameter; "scalar" for one number.
    """

    key: str
    _: KW_ONLY
    shape: str | None = None

    @without_our_frames
    def __post_init__(self) -> None:
        is_name = isinstance(self.key, str) and self.key.isidentifier()
        if not is_name or keyword.iskeyword(self.key) or self.key[0] == "_":
            raise SpecError(
                f"an input's key is a keyword of `step`; {self.key!r} is none"
            )
        _require(self.shape, "an input's `shape`", (None, "scalar"))


@dataclass(frozen=True, kw_only=True)
class Peer:
    """How the checkpoints of the class that a spec follows differ from the spec's.

    Args:
        in_group: For "step" or a scalar state, the key under which each group has it.
        names: For a state or a hyperparameter, its key there, or the keys of its parts.
        flat: States that are flattened there, or are one number for all elements.
        unused: Keys of states and groups that are dropped.
        only: For a setting, the one value with which its runs can be continued.
        outside: Switches that its groups lack, and which a loading optimizer so keeps.
    """

    in_group: Mapping[str, str] = field(default_factory=dict)
    names: Mapping[str, str | tuple[str, ...]] = field(default_factory=dict)
    flat: tuple[str, ...] = ()
    unused: tuple[str, ...] = ()
    only: Mapping[str, Any] = field(default_factory=dict)
    outside: tuple[str, ...] = ()

    @without_our_frames
    def __post_init__(self) -> None:
        for name in ("flat", "unused", "outside"):
            if not _are_keys(getattr(self, name)):
                raise SpecError(f"`{name}` must be a tuple of keys")
        constant = (type(None), bool, int, float, str)
        values: dict[str, tuple[str, Callable[[Any], bool]]] = {
            "in_group": ("keys", lambda x: type(x) is str),
            "names": (
                "keys or tuples of them",
                lambda x: type(x) is str or _are_keys(x),
            ),
            "only": ("constants", lambda x: type(x) in constant),
        }
        for name, (what, fits) in values.items():
            items = getattr(self, name)
            keyed = isinstance(items, dict) and _are_keys(tuple(items))
            if not keyed or not all(map(fits, items.values())):
                raise SpecError(f"`{name}` must be a dict of {what}")


def _are_keys(value: Any) -> bool:
    return isinstance(value, tuple) and all(type(key) is str for key in value)


@dataclass(frozen=True, kw_only=True)
class Conventions:
    """The arguments of `@optimizer(...)`: whom a spec follows, and that class's habits.

    Args:
        paper: A citation or a link.
        follows: The dotted name of the implementation that the spec follows.
        peer: How that implementation's checkpoints differ.
        keywords: The end of the constructor's signature, such as "foreach * maximize".
            The common keywords named here are also group keys.
        group_constants: Further group keys, with their fixed values.
        step: How `step` is stored: "tensor", "int", or None for only if it is needed.
        eager_state: Whether the constructor allocates the states.
        sparse: "also" takes sparse gradients as the dense ones that they stand for;
            "only" takes no others, and steps just the rows that they touch.
        complex: Whether complex parameters are taken.
        methods: Functions of the spec's arguments that become methods of the class.
        unpatchable: For a patch, or a name that patches should leave alone, the reason.
        blockwise: Two hyperparameters, or None for one, by which a parameter is blocks
            that each step by themselves: how many leading dimensions count matrices,
            and into how many equal blocks the rows are cut.
        optional: Hyperparameters, None by default, that are a group's keys only where
            they are set. Checkpoints then have the keys that they had without them.
        group_aliases: The settings that mark a kind of group, and what its own keys mean
            there: another hyperparameter that gets the value, or further settings.
    """

    paper: str = ""
    follows: str = ""
    peer: Peer = field(default_factory=Peer)
    keywords: str = "* maximize"
    group_constants: Mapping[str, Any] = field(default_factory=dict)
    step: str | None = "tensor"
    eager_state: bool = False
    sparse: str | None = None
    complex: bool = True
    methods: tuple[Any, ...] = ()
    unpatchable: Mapping[str, str] = field(default_factory=dict)
    blockwise: tuple[str | None, ...] = ()
    optional: tuple[str, ...] = ()
    group_aliases: tuple[Mapping[str, Any], ...] = ()

    @without_our_frames
    def __post_init__(self) -> None:
        _require(self.step, "`step`", ("tensor", "int", None))
        _require(self.sparse, "`sparse`", (None, "also", "only"))
        kinds: dict[Any, tuple[str, ...]] = {
            str: ("paper", "follows", "keywords"),
            bool: ("eager_state", "complex"),
            dict: ("group_constants", "unpatchable"),
            tuple | list: ("methods", "blockwise", "optional", "group_aliases"),
            Peer: ("peer",),
        }
        for kind, names in kinds.items():
            for name in names:
                if not isinstance(getattr(self, name), kind):
                    wanted = getattr(kind, "__name__", "tuple")
                    raise SpecError(f"`{name}` must be a {wanted}")


@dataclass(frozen=True)
class Patch:
    """Equations to go into another spec, after the last assignment to `after`."""

    source: Source
    after: str
    replaces: tuple[str, ...] = ()
    paper: str = ""
    methods: tuple[Any, ...] = ()
    discards: bool = False

    @property
    def name(self) -> str:
        return self.source.function.__name__


@dataclass(eq=False)
class Definition:
    """A spec as it was written: a function, its conventions and its patches."""

    name: str
    source: Source
    conventions: Conventions
    patches: tuple[Patch, ...] = ()
    home: str = ""
    """The module whose code made it."""
    named: bool = True
    """False while `name` is only a stand-in for that of a variable."""
