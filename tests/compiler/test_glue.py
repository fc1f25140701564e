"""What the glue between the stages computes, and how long it keeps it."""

import pytest
import torch

from optgen.backends.freeing import assigned, freeing
from optgen.compiler import analyse
from optgen.ir.stages import schedule
from optgen.measuring.memory import peak_bytes
from tests.compiler.helpers import assert_agrees, load
from tests.support import random_tensors


def test_each_temporary_is_freed_after_the_statement_that_last_uses_it():
    lines = [
        "a: Value = f(given)",
        "(b, unused) = g(a)",
        "for _ in range(2):",
        "    inner = s.a + b",
        "c = given == 1",
        "d = c",
        "return d",
    ]
    assert assigned(lines) == {"a", "b", "unused", "c", "d"}
    assert freeing(lines, assigned(lines)) == [
        *lines[:2], "del a, unused", *lines[2:4], "del b", *lines[4:],
    ]  # fmt: skip


def test_a_chain_of_products_holds_only_a_few_at_once(tmp_path):
    chain = "\n".join(f"        x{i + 1} = x{i} @ g" for i in range(12))
    text = f"""
    @optimizer
    def Trial(p, g, t):
        x0 = g.T\n{chain}
        p = p - x12
    """
    p, p.grad = random_tensors([(64, 64)] * 2)
    optimizer = load(tmp_path, text).build()([p], implementation="native")
    optimizer.step()
    assert peak_bytes(optimizer.step) <= 3 * p.nbytes


@pytest.mark.parametrize(
    "divisor, roots_in_kernels",
    [
        ("sqrt(row / mean(row, dim=-2)) * sqrt(column)", 0),
        ("sqrt(row + sum(p**2, dim=-1))", 0),
        ("sqrt(row * column)", 1),
        ("sqrt(row + g**2)", 1),
    ],
)
def test_a_rows_root_is_taken_once_and_an_outer_product_is_never_stored(
    divisor, roots_in_kernels, tmp_path
):
    text = f"""
    @optimizer
    def Trial(p, g, t, *, lr=0.1):
        row, column = 1 + mean(g**2, dim=-1), 1 + mean(g**2, dim=-2)
        p = p - lr * g / ({divisor})
    """
    spec = load(tmp_path, text)
    nodes = schedule(analyse(spec)).stages[-1].nodes
    assert sum(node.op == "sqrt" for node in nodes) == roots_in_kernels
    assert_agrees(spec, [{}], torch.float32, shapes=[(5, 7), (2, 3, 4)], steps=2)


def test_the_glue_chooses_by_a_tensor_where_one_arm_cannot_be_taken(tmp_path):
    text = """
    @optimizer
    def Trial(p, g, t, *, flag=True):
        row = mean(g**2, dim=-1)
        x = row + 1
        if flag and t > 1:
            x = sqrt(x)
        p = p - g / (sqrt(row) if t > 1 else sqrt(x))
    """
    assert_agrees(load(tmp_path, text), [{}, {"flag": False}], shapes=[(5, 7)], steps=3)
