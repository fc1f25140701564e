"""Reads a whole spec: its function, its patches and its methods."""

import ast
import dataclasses
import keyword

import sympy

from optgen import limits
from optgen.errors import SpecError, suggestion
from optgen.language.declarations import Conventions, Definition, Patch, Peer, Shared
from optgen.language.descriptions import (
    docstring,
    read_docstring,
    with_conventional_doc,
)
from optgen.language.expressions import call, literal
from optgen.language.program import (
    REQUIRED,
    SEED,
    SKIP,
    Block,
    Check,
    Choice,
    Equation,
    Hyperparameter,
    Method,
    Passed,
    Program,
    Repeat,
    Statement,
    Stored,
    assigned,
    expression_of,
    names_in,
    read,
    rewritten,
    walk,
    with_expression,
)
from optgen.language.read_signature import Signature, plain_constant
from optgen.language.read_statements import MakeReader, StatementReader
from optgen.language.scope import Budget, Scope
from optgen.language.source import Source
from optgen.runtime.core.keywords import KEYWORDS, TORCH_KEYWORDS


def read_spec(
    definition: Definition | Program, make_reader: MakeReader = StatementReader
) -> Program:
    """The equations of `definition`, or a `SpecError` that points at its mistake."""
    if isinstance(definition, Program):
        return definition
    with limits.deep_recursion():
        reader = _SpecReader(definition, make_reader)
        try:
            return reader.program()
        except SpecError as error:
            raise error.at(reader.position) from None


def _names_in(tree: ast.AST) -> list[str]:
    return [
        node.id if isinstance(node, ast.Name) else node.arg
        for node in ast.walk(tree)
        if isinstance(node, ast.Name | ast.arg)
    ]


class _SpecReader:
    def __init__(self, definition: Definition, make_reader: MakeReader) -> None:
        self.definition, self.make_reader = definition, make_reader
        sources = [definition.source, *(patch.source for patch in definition.patches)]
        self.budget = Budget(
            shown={name for s in sources for name in _names_in(s.tree)}
        )
        self.stored: list[Stored] = []
        self.inputs: list[Passed] = []
        self.hyperparameters: dict[str, Hyperparameter] = {}
        self.signature = Signature(definition.source)
        self.position = definition.source.position(self.signature.tree)
        plain = self.signature.plain
        if len(plain) != 3:
            raise definition.source.error(
                plain[3] if len(plain) > 3 else self.signature.tree,
                "a spec starts with three arguments: the parameter, its gradient and the "
                'step count. States follow as `m=State("key")`, hyperparameters after a `*`',
            )
        self.leading = [arg.arg for arg in plain]
        self.body: list[Statement] = []
        self.patched_in: set[int] = set()
        self.replaced: dict[str, str] = {}
        """For a hyperparameter, the patch that has taken it over."""
        self.meanings: dict[str, sympy.Expr] = {}
        """What the arguments of the spec and its patches stand for."""

    def program(self) -> Program:
        definition, conventions = self.definition, self.definition.conventions
        self.body = list(self._function(self.signature, prefix=""))
        docs, own_states = [self._describe(self.signature)], len(self.stored)
        for patch in definition.patches:
            doc = self._patch(patch)
            docs.append(f"With `{patch.name}`: {doc} {patch.paper}".strip(": "))
        methods = self._methods()
        self._check_use(methods)
        self._check_conventions()
        if definition.patches:
            conventions = dataclasses.replace(
                conventions, follows="", peer=Peer(), blockwise=()
            )
        if self._waits_for_a_step(self.stored[own_states:]):
            conventions = dataclasses.replace(conventions, eager_state=False)
        if self.budget.draws and SEED not in self.hyperparameters:
            conventions = self._with_seed(conventions)
        if position := self.budget.over_dimensions:
            ndim = call("ndim", sympy.Symbol(self.leading[0]))
            few = call("le", ndim, literal(limits.DIMENSIONS))
            self.body.insert(0, Check(few, (), position))
        body = tuple(self.body)
        return Program(
            definition.name,
            "\n\n".join(filter(None, docs)),
            self.leading[0],
            self.leading[1],
            self.leading[2],
            tuple(self.stored),
            tuple(
                with_conventional_doc(h, body) for h in self.hyperparameters.values()
            ),
            body,
            methods,
            conventions,
            self.position,
            tuple(self.budget.warnings),
            self.budget.outside.unchanged,
            tuple(self.inputs),
            bool(self.budget.draws),
        )

    def _waits_for_a_step(self, states: list[Stored]) -> bool:
        """Whether one of a patch's states starts from what only its first step can see."""
        firsts = {call("first", sympy.Symbol(state.name)) for state in states}
        asks = any(
            expression_of(s).has(*firsts) for s in walk(tuple(self.body)) if firsts
        )
        return asks or any(names_in(state.init) & {*self.leading} for state in states)

    def _with_seed(self, conventions: Conventions) -> Conventions:
        if SEED in (*self.leading, *self._declared()):
            message = f"a spec that draws random numbers has the keyword `{SEED}`; rename this `{SEED}`"
            raise SpecError(message, self.position)
        doc = "the seed of the random numbers; by default torch's initial seed"
        self.hyperparameters[SEED] = Hyperparameter(SEED, None, self.position, doc=doc)
        star = [] if "*" in conventions.keywords.split() else ["*"]
        keywords = " ".join([conventions.keywords, *star, SEED])
        return dataclasses.replace(conventions, keywords=keywords)

    def _declared(self) -> list[str]:
        """The states and the inputs, by the names of their arguments."""
        states = [state.name.partition("[")[0] for state in self.stored]
        return states + [each.name for each in self.inputs]

    def _names(self) -> list[str]:
        own = [name for name in assigned(tuple(self.body)) if name.isidentifier()]
        stored = self._declared()
        return list(
            dict.fromkeys([*self.leading, *stored, *self.hyperparameters, *own])
        )

    def _listing(self) -> str:
        return f"{self.definition.source.function.__name__} has: {', '.join(self._names())}"

    def _function(self, signature: Signature, prefix: str) -> Block:
        """Adds a function's states and hyperparameters, and reads its body."""
        source = signature.source
        taken = self._names() if prefix else []
        for arg in signature.plain if prefix else []:
            if arg.arg not in taken:
                near = suggestion(arg.arg, taken) or "."
                raise source.error(
                    arg, f"the base has no `{arg.arg}`{near} {self._listing()}"
                )
        hyperparameters = signature.hyperparameters()
        arguments = signature.tree.args
        for arg in [*arguments.posonlyargs, *arguments.args, *arguments.kwonlyargs]:
            if arg.arg in taken and arg not in signature.plain:
                raise source.error(
                    arg,
                    f"`{arg.arg}` clashes with a name of the base; rename it, or take it as a positional argument. {self._listing()}",
                )
        self.hyperparameters |= hyperparameters
        for state in signature.states(
            [*self.leading[:2], *self.hyperparameters], self.budget
        ):
            self._add_state(state)
        scope = Scope(source, signature.tree, prefix)
        for passed in signature.inputs:
            self._add_input(passed)
        self.meanings = signature.names() | self.meanings
        scope.bound |= {name: self.meanings[name] for name in signature.names()}
        reader = self.make_reader(scope, self.budget)
        block = reader.body(signature.tree.body)
        for name, parts in reader.unpacked.items():
            if name in self.hyperparameters and all(map(str.isidentifier, parts)):
                self.hyperparameters[name] = dataclasses.replace(
                    self.hyperparameters[name], parts=parts
                )
        return block

    def _describe(self, signature: Signature, replaced: tuple[str, ...] = ()) -> str:
        """Takes the descriptions out of a function's docstring, and returns the rest."""
        names = [*(arg.arg for arg in signature.tree.args.kwonlyargs), *replaced]
        rest, described = read_docstring(signature.source, names, self.budget.warnings)
        for name in names:
            self.hyperparameters[name] = dataclasses.replace(
                self.hyperparameters[name], doc=described.get(name, "")
            )
        return rest

    def _add_state(self, state: Stored) -> None:
        shared = isinstance(state.declared, Shared)
        keys = [s.key for s in self.stored if isinstance(s.declared, Shared) == shared]
        if shared:
            keys += ["params", *self.hyperparameters, *TORCH_KEYWORDS]
        else:
            keys += ["step", "compensation", *(f"{key}.scale" for key in keys)]
        if state.key in keys:
            message = f"the key {state.key!r} is taken; these are: {', '.join(keys)}"
            raise SpecError(message, state.position)
        self.stored.append(state)

    def _add_input(self, passed: Passed) -> None:
        keys = [
            "self",
            "closure",
            "shared",
            "step_with_inputs",
            *KEYWORDS,
            *self.hyperparameters,
        ]
        if passed.key in (*keys, *(each.key for each in self.inputs)):
            message = f"the keyword {passed.key!r} is taken; give this input another"
            raise SpecError(message, passed.position)
        self.inputs.append(passed)

    def _patch(self, patch: Patch) -> str:
        """Puts a patch's equations in, and returns what its docstring says of it."""
        signature = Signature(patch.source)
        decorator = next(iter(signature.tree.decorator_list), signature.tree)
        base = self.definition.source.function.__name__
        for name in (patch.name, patch.after, *patch.replaces):
            if reason := self.definition.conventions.unpatchable.get(name):
                message = f"`{patch.name}` does not fit {base}: {reason}"
                raise patch.source.error(decorator, message)
        patches = self.definition.patches
        for earlier in patches[: patches.index(patch)] if patch.discards else ():
            if earlier.after == patch.after:
                message = f"`{patch.name}` discards the `{patch.after}` that `{earlier.name}` works on; give `{patch.name}` first"
                raise patch.source.error(decorator, message)
        place = self._place(patch, decorator)
        known = self._known_after(self.body[:place])
        block = self._function(signature, self.budget.prefix(patch.name))
        for arg in signature.plain:
            if arg.arg not in known:
                message = f"{base} has not set `{arg.arg}` on every path by the time that it sets `{patch.after}`"
                raise patch.source.error(arg, message)
        for name in patch.replaces:
            if name not in self.hyperparameters:
                message = f"`{patch.name}` replaces `{name}`, which the base lacks. {self._listing()}"
                raise patch.source.error(decorator, message)
            if name in self.replaced:
                message = f"`{patch.name}` replaces `{name}`, which `{self.replaced[name]}` has replaced already"
                raise patch.source.error(decorator, message)
            self.replaced[name] = patch.name
            self.body = [self._without(name, statement) for statement in self.body]
        self.body[place:place] = block
        self.patched_in.update(map(id, block))
        return self._describe(signature, patch.replaces)

    def _place(self, patch: Patch, decorator: ast.AST) -> int:
        """Where a patch goes: after its anchor, and after earlier patches there."""
        setting = [i for i, s in enumerate(self.body) if patch.after in assigned((s,))]
        if patch.after == self.leading[1]:
            setting = [-1]
        if not setting or patch.after not in self._known_after(self.body):
            message = f"`{patch.name}` goes after `{patch.after}`, which the base does not set. {self._listing()}"
            raise patch.source.error(decorator, message)
        place = setting[-1] + 1
        while place < len(self.body) and id(self.body[place]) in self.patched_in:
            place += 1
        return place

    def _known_after(self, block: list[Statement] | Block) -> set[str]:
        known = {*self.leading, *self.hyperparameters, *self._declared()}
        for statement in block:
            if isinstance(statement, Equation):
                known.add(statement.target)
            elif isinstance(statement, Choice):
                known |= self._known_after(statement.then) & self._known_after(
                    statement.otherwise
                )
        return known

    def _without(self, name: str, statement: Statement) -> Statement:
        """A statement of the base, with 0 in place of the hyperparameter `name`."""
        if id(statement) in self.patched_in:
            return statement

        def zeroed(inner: Statement) -> Statement:
            if isinstance(inner, Check | Repeat):
                return inner
            zero = {sympy.Symbol(name): sympy.S.Zero}
            with sympy.evaluate(False):
                if isinstance(inner, Equation) and inner.whole is not None:
                    return dataclasses.replace(inner, whole=inner.whole.xreplace(zero))
                return with_expression(inner, expression_of(inner).xreplace(zero))

        return rewritten((statement,), zeroed)[0]

    def _methods(self) -> tuple[Method, ...]:
        definition, methods = self.definition, dict[str, Method]()
        for patch in (None, *definition.patches):
            for function in (patch or definition.conventions).methods:
                method = self._method(Source.of(function))
                if patch and method.name in methods:
                    raise patch.source.error(
                        patch.source.tree,
                        f"`{patch.name}` adds the method `{method.name}`, which {definition.source.function.__name__} or an earlier patch has already",
                    )
                methods[method.name] = method
        return tuple(methods.values())

    def _method(self, source: Source) -> Method:
        signature = Signature(source)
        tree = signature.tree
        allowed = [
            self.leading[0],
            *(s.name for s in self.stored),
            *self.hyperparameters,
        ]
        if tree.name.startswith("_") or tree.name in _OPTIMIZER_ATTRIBUTES:
            raise source.error(
                tree, f"every optimizer has `{tree.name}`; choose another name"
            )
        scope = Scope(source, tree, self.budget.prefix(tree.name))
        for arg in [*tree.args.posonlyargs, *tree.args.args, *tree.args.kwonlyargs]:
            if arg.arg not in allowed:
                raise source.error(
                    arg, f"a method may take {', '.join(allowed)}, but not `{arg.arg}`"
                )
            scope.bound[arg.arg] = sympy.Symbol(arg.arg)
        body = self.make_reader(scope, self.budget).body(tree.body)
        return Method(tree.name, docstring(source), body)

    def _check_use(self, methods: tuple[Method, ...]) -> None:
        body, param = tuple(self.body), self.leading[0]
        if param not in assigned(body):
            message = (
                f"the parameter is never updated; end with `{param} = {param} - ...`"
            )
            raise SpecError(message, self.position)
        used = {name.partition("[")[0] for name in (*read(body), *assigned(body))}
        for state in self.stored:
            name = state.name.partition("[")[0]
            if name not in used and not (state.is_mode and methods):
                message = f"the state `{name}` is never used; use it or remove it"
                raise SpecError(message, state.position)
        equations = {s.target: s for s in walk(body) if isinstance(s, Equation)}
        for passed in self.inputs:
            if passed.name in equations:
                message = f"the input `{passed.name}` is read-only; use another name"
                raise SpecError(message, equations[passed.name].position)
            if passed.name not in used:
                message = (
                    f"the input `{passed.name}` is never used; use it or remove it"
                )
                raise SpecError(message, passed.position)
        for statement in body:
            if isinstance(statement, Equation) and statement.target == SKIP:
                message = "`skip()` stands under a test, as in `if not isfinite(...):`"
                raise SpecError(message, statement.position)

    def _check_conventions(self) -> None:
        name, conventions = self.definition.name, self.definition.conventions
        if not name.isidentifier() or keyword.iskeyword(name):
            raise SpecError(f"{name!r} cannot be the name of a class", self.position)
        words = conventions.keywords.split()
        for word in words:
            if (
                word not in ("*", *TORCH_KEYWORDS, *self.hyperparameters)
                or words.count(word) > 1
            ):
                message = f"`keywords` may name `*`, {', '.join(TORCH_KEYWORDS)} and hyperparameters, once each; not `{word}`"
                raise SpecError(message, self.position)
        names = conventions.blockwise
        if names and (
            len(names) != 2
            or any(x not in (None, *self.hyperparameters) for x in names)
        ):
            message = "`blockwise` takes two names of hyperparameters, of which one may be None"
            raise SpecError(message, self.position)
        unset = [x.name for x in self.hyperparameters.values() if x.default is None]
        for key in conventions.optional:
            if key not in unset:
                message = f"`optional` names hyperparameters that are None by default, not {key!r}"
                raise SpecError(message, self.position)
        if conventions.group_aliases and not self._aliases_fit(
            conventions.group_aliases
        ):
            message = (
                "`group_aliases` takes two dicts: constants for hyperparameters, and for "
                "each key a hyperparameter's name or more such constants"
            )
            raise SpecError(message, self.position)
        for key, value in conventions.group_constants.items():
            if not isinstance(key, str) or plain_constant(value) is REQUIRED:
                raise SpecError(
                    "`group_constants` maps strings to constants", self.position
                )

    def _aliases_fit(self, aliases: tuple[object, ...]) -> bool:
        def are_settings(x: object) -> bool:
            return isinstance(x, dict) and all(
                key in self.hyperparameters
                and isinstance(value, str | float | int | None)
                for key, value in x.items()
            )

        if len(aliases) != 2 or not isinstance(aliases[1], dict):
            return False
        return are_settings(aliases[0]) and all(
            isinstance(key, str)
            and are_settings({x: None} if isinstance(x, str) else x)
            for key, x in aliases[1].items()
        )


_OPTIMIZER_ATTRIBUTES = (
    "step", "state", "defaults", "param_groups", "zero_grad", "state_dict", "inspect",
    "load_state_dict", "add_param_group", "routes", "step_in_backward", "rule",
    "implementation", "share_memory",
)  # fmt: skip
