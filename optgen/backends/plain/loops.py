"""The names and equations inside counted loops, which the IR holds as bare graphs."""

from optgen.ir.algorithm import Algorithm, _inputs
from optgen.ir.dataflow import Flow
from optgen.ir.guards import Guards
from optgen.ir.lower import Lowering
from optgen.ir.nodes import Node, everything
from optgen.ir.statements import Body, Branch, Let
from optgen.language.program import Block


class LoopLabels(Lowering):
    """Lowers the spec again. Nodes are interned, so it meets the very same ones."""

    def __init__(self, algorithm: Algorithm) -> None:
        super().__init__(algorithm.program, _inputs(algorithm.program), Guards())
        self.names: dict[Node, str] = {}
        self.equations: dict[Node, tuple[str, ...]] = {}
        self._depth = 0
        if any(node.op == "loop" for node in everything(algorithm.results.values())):
            self.run(algorithm.program.body)

    def run(self, block: Block) -> None:
        starts_loop, outer = self._loops > self._depth, self._depth
        self._depth = self._loops
        super().run(block)
        self._depth = outer
        if starts_loop:
            self._label(tuple(self.body), Flow())

    def _label(self, body: Body, flow: Flow) -> None:
        for step in body:
            if isinstance(step, Branch):
                for arm in (step.then, step.otherwise):
                    self._label(arm, Flow(dict(flow.values)))
            elif isinstance(step, Let) and step.comments:
                self.equations.setdefault(flow.value(step.value), step.comments)
            flow.run((step,))
        self.names = flow.names | self.names
