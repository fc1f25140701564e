"""What one step costs, counted in the IR: state, operations and passes over memory."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from optgen import limits
from optgen.backends.hoisted import HostWriter
from optgen.backends.names import Names
from optgen.ir.algorithm import Algorithm, Slot
from optgen.ir.guards import condition
from optgen.ir.nodes import Kind, Node, everything
from optgen.ir.stages import Schedule, Stage, schedule
from optgen.language.program import REQUIRED
from optgen.operations import MATRIX_OPERATIONS, OPERATIONS
from optgen.runtime.core import scalars
from optgen.runtime.core.terms import Facts
from optgen.runtime.tensor_ops import tables

SHAPE = (1024, 1024)
STEP = 1003
"""Past a short warm-up, and between the steps on which periodic work falls."""

Evaluate = Callable[[Node], Any]


@dataclass(frozen=True)
class Costs:
    """For a float32 parameter of `SHAPE` at `STEP`, with the default hyperparameters."""

    state_bytes: float
    """For each element of the parameter."""
    elementwise: Counter[str]
    others: Counter[str]
    """Reductions and matrix operations. A loop's count once for each round."""
    passes: list[tuple[int, int]]
    """The parameter, gradient and states of their size that each reads and writes."""


def _evaluator(algorithm: Algorithm) -> Evaluate:
    """Runs the code that the back ends write for hoisted values."""
    program = algorithm.program
    group = {
        h.name: (0.5,) * len(h.parts) or 0.5 if h.default is REQUIRED else h.default
        for h in program.hyperparameters
    }
    group |= {state.key: True for state in program.stored if state.is_mode}
    group |= {f"<{each.key}>": 0.5 for each in program.inputs}
    facts = Facts(float(STEP), torch.Size(SHAPE))
    names = vars(scalars) | vars(tables) | {"group": group, "at": facts}
    writer = HostWriter(algorithm, Names())

    def evaluate(node: Node) -> Any:
        (code,) = writer.values([node])
        exec("\n".join(writer.lines), names)
        writer.lines.clear()
        return eval(code.text, names)

    return evaluate


def _state_bytes(slot: Slot, evaluate: Evaluate) -> float:
    if slot.shared or not evaluate(condition(slot.exists)):
        return 0
    declared: Any = slot.stored.declared
    named = {None: SHAPE, "scalar": (), "row": SHAPE[:1], "column": SHAPE[1:]}
    sizes = evaluate(slot.sizes) if slot.sizes else named[declared.shape]
    return float(math.prod(sizes)) * (8 if declared.dtype == "float64" else 4)


def _operations(
    plan: Schedule, evaluate: Evaluate
) -> tuple[Counter[str], Counter[str]]:
    elementwise, others = Counter[str](), Counter[str]()

    def count(node: Node, times: int) -> None:
        hoisted_choice = node.op == "where" and node.args[0].kind is Kind.HOST
        if node.op == "reduce" or node.op in MATRIX_OPERATIONS:
            others[node.attr[0] if node.op == "reduce" else node.op] += times
        elif (
            node.op in (*OPERATIONS, "draw")
            and node.kind is Kind.PARAM
            and not hoisted_choice
        ):
            elementwise[node.op] += times

    for node, guard in plan.need.items():
        if evaluate(condition(guard)):
            count(node, 1)
            for inner in everything(node.attr.results if node.op == "loop" else ()):
                count(inner, int(evaluate(node.args[0])))
    return elementwise, others


def _traffic(plan: Schedule, stage: Stage, evaluate: Evaluate) -> tuple[int, int]:
    exists = list(plan.operands.values())
    reads = sum(bool(evaluate(exists[index])) for index in stage.reads)
    writes = [o for o in stage.outputs if o.action in ("store", "keep")]
    return reads, sum(bool(evaluate(output.wanted)) for output in writes)


def costs(algorithm: Algorithm) -> Costs:
    with limits.deep_recursion():
        plan, evaluate = schedule(algorithm), _evaluator(algorithm)
        state = sum(_state_bytes(slot, evaluate) for slot in algorithm.slots)
        stages = (stage for stage in plan.stages if evaluate(stage.needed))
        passes = [_traffic(plan, stage, evaluate) for stage in stages]
        return Costs(state / math.prod(SHAPE), *_operations(plan, evaluate), passes)
