"""The verifier of the IR refuses what no pass may make."""

import pytest

from optgen.ir.nodes import ONE, TRUE, Kind, Type, make
from optgen.ir.verifier import MalformedIR, verify

PARAM = make("var", attr=("p", 0), kind=Kind.PARAM)
MATRIX = make("whole", PARAM, kind=Kind.SHAPED)


@pytest.mark.parametrize(
    "node, message",
    [
        (make("frobnicate", PARAM), "is in no table"),
        (make("add", PARAM), "takes 2 operands"),
        (make("add", PARAM, ONE, kind=Kind.SCALAR), "lower kind"),
        (make("add", PARAM, MATRIX), "no `spread`"),
        (make("lt", PARAM, ONE), "cannot give a number"),
        (make("logical_and", PARAM, TRUE, type=Type.BOOL), "number for a condition"),
        (make("matmul", MATRIX, PARAM, kind=Kind.SHAPED), "takes 2 tensors"),
        (make("triu", MATRIX), "and then"),
        (make("spread", MATRIX), "kind PARAM"),
        (make("reduce", PARAM, PARAM), "takes one operand"),
    ],
)
def test_a_malformed_node_is_refused(node, message):
    verify([PARAM, MATRIX])
    with pytest.raises(MalformedIR, match=message):
        verify([node])
