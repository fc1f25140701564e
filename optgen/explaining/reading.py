"""Reads a spec, or a patch that has no base yet."""

import inspect
from dataclasses import replace

from optgen import limits
from optgen.errors import SpecError
from optgen.language.declarations import Conventions, Definition, Patch
from optgen.language.descriptions import read_docstring
from optgen.language.program import Method, Program
from optgen.language.read_signature import Signature
from optgen.language.read_statements import MakeReader, StatementReader
from optgen.language.reader import read_spec
from optgen.language.scope import Budget, Scope
from optgen.language.source import Source

Equations = Definition | Patch


def sources(spec: Equations) -> list[Source]:
    patches = () if isinstance(spec, Patch) else spec.patches
    return [spec.source, *(patch.source for patch in patches)]


def asked_for(signature: Signature) -> list[str]:
    """The names that the states' `init` and `shape` take, and have no default for."""
    functions = (
        function
        for *_, declared in signature.stored
        for function in (declared.init, getattr(declared, "shape", None))
        if callable(function)
    )
    return [
        name
        for function in functions
        for name, taken in inspect.signature(
            Source.of(function).function
        ).parameters.items()
        if taken.default is taken.empty
    ]


def read_program(spec: Equations, reader: MakeReader = StatementReader) -> Program:
    if isinstance(spec, Definition):
        return read_spec(spec, reader)
    with limits.deep_recursion():
        try:
            return _by_itself(spec, reader)
        except SpecError as error:
            raise error.at(spec.source.position(spec.source.tree)) from None


def _by_itself(patch: Patch, reader: MakeReader) -> Program:
    """The base is taken to call its first three arguments `p`, `g` and `t`."""
    budget, signature = Budget(), Signature(patch.source)

    def method(source: Source) -> Method:
        own = Signature(source)
        scope = Scope(source, own.tree, bound={**own.names()})
        return Method(own.tree.name, "", reader(scope, budget).body(own.tree.body))

    hyperparameters = signature.hyperparameters()
    stored = tuple(signature.states([*hyperparameters, *asked_for(signature)], budget))
    doc, described = read_docstring(
        patch.source, [*hyperparameters, *patch.replaces], []
    )
    return Program(
        patch.name,
        doc,
        "p",
        "g",
        "t",
        stored,
        tuple(replace(h, doc=described.get(k, "")) for k, h in hyperparameters.items()),
        method(patch.source).body,
        tuple(method(Source.of(function)) for function in patch.methods),
        Conventions(paper=patch.paper),
        patch.source.position(signature.tree),
        (),
        budget.outside.unchanged,
        tuple(signature.inputs),
    )
