"""Symmetric products, 16-bit products, and products that several stages need."""

from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from optgen.compiler import analyse
from optgen.ir.nodes import everything
from optgen.ir.rewrites import SYMMETRIC
from optgen.optim._runtime.tensor_ops import products
from tests.compiler.helpers import load
from tests.support import IMPLEMENTATIONS, make, random_tensors, take_steps

SPEC = """
@optimizer
def Trial(p, g, t, m=State("m"), *, lr=0.1):
    m = 0.9 * m + g
    A, B = g @ g.T, m @ m.T
    p = p - lr * ({}) @ g
"""


class Products(TorchDispatchMode):
    """Counts multiplications, and notes the operands' dtypes."""

    def __init__(self):
        super().__init__()
        self.work, self.dtypes = 0, set()

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        if function.overloadpacket.__name__ in ("mm", "bmm", "addmm", "baddbmm"):
            a, b = arguments[-2:]
            self.work += a.numel() * b.shape[-1]
            self.dtypes.add(a.dtype)
        return function(*arguments, **(keywords or {}))


@pytest.mark.parametrize(
    "matrix, symmetric",
    [
        ("A @ A", True),
        ("(2 * A + A @ A) @ A", True),
        ("(m @ g.T) @ (m @ g.T).T", True),
        ("m @ (g.T @ g) @ m.T", True),
        ("A @ B", False),
        ("(A + B) @ A", False),
        ("(A * A) @ A", False),
        ("(A + 1) @ A", False),
        ("g @ m.T", False),
        ("m @ (g.T @ m) @ m.T", False),
    ],
)
def test_only_what_is_symmetric_is_marked(matrix, symmetric, tmp_path):
    algorithm = analyse(load(tmp_path, SPEC.format(matrix)))
    nodes = everything(algorithm.results.values())
    last = [node for node in nodes if node.op == "matmul"][-1]
    product = next(x for x in everything(last.args[:1])[::-1] if x.op == "matmul")
    assert (product.attr == SYMMETRIC) is symmetric
    g, m = random_tensors([(4, 4)] * 2, dtype=torch.float64)
    value = eval(matrix, {"g": g, "m": m, "A": g @ g.T, "B": m @ m.T})
    assert torch.allclose(value, value.T) is symmetric


@pytest.mark.parametrize("tall", [False, True])
@pytest.mark.parametrize("lead", [(), (1,), (2, 1)], ids=str)
@torch.no_grad()
def test_a_triangle_gives_the_whole_product_for_less(lead, tall):
    x, base = random_tensors([(*lead, 300, 530), (*lead, 530, 530)])
    x = x.mT if tall else x.mT.contiguous()
    whole = x @ x.mT
    cases = [
        (lambda: products.matmul(x, x.mT, True), whole),
        (lambda: products.addmm(whole, x, x.mT, 2.0, 3.0, "sum"), 5 * whole),
        (lambda: products.addmm(base, x, x.mT, 2.0, 1.0, "product"), 2 * base + whole),
        (
            lambda: products.addmm(base.mT, x, x.mT, 1.0, 1.0, "product"),
            base.mT + whole,
        ),
    ]
    for compute, expected in cases:
        with Products() as counted:
            found = compute()
        torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-3)
        assert counted.work < 0.65 * x.numel() * 530


@torch.no_grad()
def test_a_chain_of_16_bit_products_rounds_each():
    (x,) = random_tensors([(2, 6, 9)], dtype=torch.bfloat16)
    with mock.patch.object(products, "is_slow_to_multiply", lambda x: x.itemsize == 2):
        gram = products.matmul(x, x.mT)
        found = products.matmul(gram[:, 1:].mT, x[:, :5])
    expected = (x.float() @ x.float().mT).bfloat16()
    expected = (expected[:, 1:].mT.float() @ x[:, :5].float()).bfloat16()
    assert torch.equal(found, expected)


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_a_cpu_without_the_instructions_multiplies_in_float32(implementation):
    optimizer = make("Muon", random_tensors([(6, 9)]), implementation=implementation)
    with mock.patch.object(torch.cpu, "get_capabilities", dict, create=True):
        with Products() as counted:
            take_steps(optimizer, range(1))
    assert counted.dtypes == {torch.float32}


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_no_product_is_computed_twice(implementation):
    optimizer = make("SOAP", random_tensors([(6, 9)]), implementation=implementation)
    take_steps(optimizer, range(2))
    with Products() as counted:
        take_steps(optimizer, range(2, 3))
    # On each side: the gradient and the momentum in, the update out, and the factor.
    assert counted.work == 4 * 6 * 9 * (6 + 9)


@pytest.mark.parametrize(
    "left, right, share",
    [
        ("triu(A)", "B", 0.65),
        ("triu(A, 1).T / 2", "B", 0.65),
        ("2 * triu(A)", "triu(B)", 0.5),
        ("triu(A).T", "triu(B)", 0.65),
        ("triu(A, -1)", "B", 1),
    ],
)
def test_a_triangular_operands_zeros_are_passed_over(left, right, share, tmp_path):
    text = f"""
    from optgen import triu

    @optimizer
    def Trial(p, g, t):
        A, B = g, g.T
        p = 3 * B - ({left}) @ {right}
    """
    p, p.grad = random_tensors([(530, 530)] * 2)
    names = {"A": p.grad, "B": p.grad.T, "triu": torch.triu}
    expected = eval(f"3 * B - ({left}) @ {right}", names)
    with Products() as counted:
        load(tmp_path, text).build()([p], implementation="foreach").step()
    torch.testing.assert_close(p, expected, rtol=1e-5, atol=1e-3)
    assert share - 0.05 < counted.work / 530**3 <= share
