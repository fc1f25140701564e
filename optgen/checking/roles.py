"""How a spec uses its hyperparameters, which tells what values are worth trying."""

from collections import defaultdict

from optgen.checking.reference_math import COMPARISONS
from optgen.checking.reference_matrices import MATRIX
from optgen.checking.reference_terms import Term, Terms, term
from optgen.language.printing import REDUCTIONS
from optgen.language.program import Check, Choice, Equation, Program, Repeat, statements

TIME, SIZE, DATA = "<step count>", "<shape>", "<tensors>"
_SIZED = ("reshape", "eye", "leading", "split", "blocks", "unblocks", "bands", "triu")


class Roles:
    """What one reading of the equations shows.

    Attributes:
        counts: Hyperparameters that stand for sizes, periods or rounds.
        limits: Those that are compared with the step count or a size, and with which.
        tested: Those that a test, a `Min` or a `Max` reads other than through a tensor.
        turned_off_by_zero: Those that are compared with 0, or are a test themselves.
        with_totals: Those that stand in one equation with a reduction over parameters.
        lengths: The length of each that is indexed or unpacked.
        options: The strings, bools and None that each is compared with.
        constants: The numbers that the asserts name.
    """

    def __init__(self, program: Program) -> None:
        self.terms = Terms.of(program)
        self.hyperparameters = {hyper.name for hyper in program.hyperparameters}
        self._sources: dict[str, set[str]] = defaultdict(set)
        self._sources |= {name: {name} for name in self.hyperparameters}
        self._sources[program.step] = {TIME}
        self._tensors = {program.param, program.grad, *(s.name for s in program.stored)}
        self._tensors |= {each.name for each in program.inputs}
        self.counts: set[str] = set()
        self.limits: dict[str, str] = {}
        self.tested: set[str] = set()
        self.turned_off_by_zero: set[str] = set()
        self.with_totals: set[str] = set()
        self.lengths: dict[str, int] = {}
        self.options: dict[str, list[object]] = defaultdict(list)
        self.constants: set[float] = set()
        self.has_matrices = any(each.op in MATRIX for each in self.terms)
        for state in program.stored:
            if state.sizes is not None:
                self.counts |= self._hypers(term(state.sizes))
        for statement in statements(program):
            root = self.terms[statement]
            for each in root.walk():
                self._use(each, isinstance(statement, Check))
            if any(each.op in REDUCTIONS and each.value[1] for each in root.walk()):
                self.with_totals |= self._hypers(root)
            if isinstance(statement, Equation):
                self._sources[statement.target] |= self.sources(root)
            elif isinstance(statement, Repeat):
                self.counts |= self._hypers(root)
            elif isinstance(statement, Choice):
                self._test(root)

    def sources(self, expr: Term) -> set[str]:
        """The hyperparameters that `expr` is made of, and TIME, SIZE or DATA. Those
        that go only into a named tensor are left out."""
        found: set[str] = set()
        for each in expr.walk():
            if each.op in ("shape", "ndim", "numel"):
                found.add(SIZE)
            elif each.op in ("rand", "randn"):
                found.add(DATA)
            elif each.op == "symbol":
                own = self._sources[each.value]
                found |= {DATA} if each.value in self._tensors or DATA in own else own
        return found

    def is_whole(self, name: str) -> bool:
        return name in self.counts or name in self.limits

    def _hypers(self, expr: Term) -> set[str]:
        return self.sources(expr) & self.hyperparameters

    def _test(self, test: Term) -> None:
        self.tested |= self._hypers(test)
        if test.op in ("symbol", "item") and len(self.sources(test)) == 1:
            self.turned_off_by_zero |= self._hypers(test)

    def _use(self, use: Term, in_assert: bool) -> None:
        op, args = use.op, use.args
        if op == "constant" and in_assert and isinstance(use.value, float):
            self.constants.add(use.value)
        elif op in _SIZED or op in ("remainder", "floor_divide"):
            for arg in args:
                if DATA not in self.sources(arg):
                    self.counts |= self._hypers(arg)
        elif op in (*REDUCTIONS, "reduced_shape") and args[1:]:
            self.counts |= self._hypers(args[1])
        elif op in ("rand", "randn"):
            self.counts |= self._hypers(args[0])
        elif op == "item" and args[1].op != "constant":
            self.counts |= self._hypers(args[1])
        elif op == "item":
            length = int(args[2].value if len(args) > 2 else args[1].value + 1)
            if args[0].op == "symbol" and args[0].value in self.hyperparameters:
                name = args[0].value
                self.lengths[name] = max(length, self.lengths.get(name, 1))
        elif op == "where":
            self._test(args[0])
        elif op.startswith("logical_") and not in_assert:
            for arg in args:
                self._test(arg)
        elif op in (*COMPARISONS, "is", "Max", "Min", "sub"):
            for side, other in (args, args[::-1]):
                self._compared(op, side, other, in_assert)

    def _compared(self, op: str, side: Term, other: Term, in_assert: bool) -> None:
        names = self._hypers(side)
        if op != "sub" and not in_assert:
            self.tested |= names
            if op in COMPARISONS and other.op == "constant" and other.value == 0:
                self._test(side)
        if other.op == "constant" and not isinstance(other.value, float):
            for name in names:
                if other.value not in self.options[name]:
                    self.options[name].append(other.value)
        for source in (TIME, SIZE):
            is_limit = op not in ("Max", "Min") or other.op == "symbol"
            if is_limit and self.sources(other) == {source}:
                self.limits |= dict.fromkeys(names, source)
