"""Tells whether a hoisted condition may be a tensor, and restates it in the spec's tests."""

import contextlib
import functools

from optgen.errors import SpecError
from optgen.ir import build
from optgen.ir.algorithm import Algorithm, is_flag, leaves
from optgen.ir.build import negated
from optgen.ir.guards import Guards, atoms
from optgen.ir.nodes import FALSE, TRUE, Kind, Node, Type, postorder, with_args
from optgen.operations import COMPARISONS, LOGIC

_NEVER_TENSORS = ("equals", "is_tensor", "size", "length", "nesting")


@functools.lru_cache(maxsize=2)
def _search(
    algorithm: Algorithm, reads_switches: bool
) -> tuple[Guards, list[Node], dict[Node, Node]]:
    """Guards, the spec's tests, and what is restated so far. A spec's writers share them,
    if they read switches alike."""
    chosen = [n.args[0] for n in algorithm.nodes if n.op == "where"]
    tests = [
        test
        for test in dict.fromkeys([*algorithm.host_names, *chosen])
        if test.kind is Kind.HOST and test.type is Type.BOOL
    ]
    asserted = postorder(each.test for each in algorithm.requirements)
    asserted += [negated(node) for node in asserted if node.type is Type.BOOL]
    # Separate guards, so that these searches do not count against the spec's limit.
    return Guards(), tests, {node: node for node in postorder([*tests, *asserted])}


class Conditions:
    """With `reads_switches`, a test that kernels are specialised on is a Python bool."""

    def __init__(self, algorithm: Algorithm, reads_switches: bool = True) -> None:
        self.algorithm, self.reads_switches = algorithm, reads_switches
        self._tensors: dict[Node, bool] = {}
        self._guards, self._tests, self._restated = _search(algorithm, reads_switches)

    def is_read(self, node: Node) -> bool:
        """Whether code reads this switch with `bool`, as its hyperparameter may be a tensor."""
        of_number = node.op == "truth" and not is_flag(node.args[0])
        if not (node.op in COMPARISONS or of_number) or "hyper" not in leaves(node):
            return False
        own = atoms(self.algorithm.guards.of(node))
        return self.reads_switches and all(map(self.algorithm.is_switch, own))

    def may_be_tensor(self, root: Node) -> bool:
        found = self._tensors
        for node in postorder([root], lambda n: () if n in found else n.args):
            if node.op in ("hyper", "step", "grad_factor", "input"):
                found[node] = not is_flag(node)
            elif node.op in _NEVER_TENSORS or self.is_read(node):
                found[node] = False
            elif node not in found:
                found[node] = any(found[arg] for arg in node.args)
        return found[root]

    def restated(self, node: Node) -> Node:
        """A guard as the spec's own tests, joined by `and` and `or`, where it can be."""
        if node.type is not Type.BOOL or node.op not in (*LOGIC, "where"):
            return node
        if node not in self._restated:
            result = node
            with contextlib.suppress(SpecError):
                for test in [*self._tests, node]:  # Orders the atoms as the spec does.
                    guard = self._guards.of(test)
                result = self._shortest(guard) or with_args(
                    node, map(self.restated, node.args)
                )
            self._restated[node] = self._restated.setdefault(result, result)
        return self._restated[node]

    def _shortest(self, guard: Node) -> Node | None:
        """`guard` as the cases in which it holds, or as those in which it fails."""
        holds, fails = self._cases(guard), self._cases(self._guards.negate(guard))
        if guard in (TRUE, FALSE) or not (holds or fails):
            return None
        if holds and (not fails or _length(holds) <= _length(fails)):
            return _joined("logical_or", [_all(case) for case in holds])
        return _all([_ruled_out(case, alone=len(fails) == 1) for case in fails])

    def _cases(self, guard: Node) -> list[list[Node]]:
        """Lists of tests, such that `guard` holds where all of one list do. Empty if
        they would take more tests than the guard has atoms."""
        guards, own = self._guards, atoms(guard)[::-1]
        # Several tensors in one test could hide that the switches alone rule it out.
        whole = [test for test in self._tests if not self.may_be_tensor(test)]
        tests = [t for t in [*whole, *own] if set(atoms(guards.of(t))) <= set(own)]
        tests.sort(key=lambda test: -len(atoms(guards.of(test))))
        cases: list[list[Node]] = []
        rest, outside = guard, guards.negate(guard)
        while rest is not FALSE and _length(cases)[0] < len(own):
            case, point = [], rest
            for test in tests:
                fits = guards.both(point, guards.of(test)) is not FALSE
                case.append(test if fits else negated(test))
                point = guards.both(point, guards.of(case[-1]))
            case = list(dict.fromkeys(case))
            for test in case[::-1]:
                fewer = [other for other in case if other is not test]
                if guards.both(guards.of(_all(fewer)), outside) is FALSE:
                    case = fewer
            cases.append(case)
            rest = guards.both(rest, guards.negate(guards.of(_all(case))))
        # So could a tensor that stands both as itself and negated.
        unknown = {test for case in cases for test in case if self.may_be_tensor(test)}
        hides = not unknown.isdisjoint(map(negated, unknown))
        is_short = _length(cases)[0] <= len(own)
        return (
            sorted(cases, key=len) if rest is FALSE and is_short and not hides else []
        )


def _length(cases: list[list[Node]]) -> tuple[int, int]:
    return sum(map(len, cases)), len(cases)


def _ruled_out(case: list[Node], alone: bool) -> Node:
    """`not (a and b)`, or `not a or not b` where that saves a `not` or brackets."""
    if alone or all(test.op in ("logical_not", "eq", "ne") for test in case):
        return _joined("logical_or", list(map(negated, case)))
    return negated(_all(case))


def _all(tests: list[Node]) -> Node:
    return _joined("logical_and", tests)


def _joined(op: str, tests: list[Node]) -> Node:
    return functools.reduce(functools.partial(build.elementwise, op), tests or [TRUE])
