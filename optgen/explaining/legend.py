"""What the notations mean that a reader cannot be expected to know."""

import re
from collections.abc import Collection

_MEANINGS = {
    "matmul": "Factors side by side are multiplied as matrices; powers, roots and quotients act on each element.",
    "each": r"$\odot$ multiplies element by element.",
    "indicator": r"$\mathbf{1}[c]$ is 1 where $c$ holds, and 0 elsewhere.",
    "size": "A dimension that THETA lacks has the size 1.",
    "item": "Indices count from 0.",
    "dim": r"A reduction with $\mathrm{dim}$ runs along that dimension only, where $-1$ is the last.",
    "unit": r"A reduction with $\mathrm{unit}$ runs along all dimensions but the first.",
    "all": r"A reduction with $\mathrm{all}$ runs over all of the model's parameter tensors.",
    "group": r"A reduction with $\mathrm{group}$ runs over all parameter tensors of the group.",
    "mat": "$mat(x)$ has a row for each index of the first dimension of $x$.",
    "unmat": "$unmat(x)$ is $x$ in the shape of THETA.",
    "reduced_shape": "$reduced_shape(THETA, i)$ is the shape of THETA with 1 in dimension $i$.",
    "unfold": "$unfold(x, i)$ has a row for each index of dimension $i$.",
    "fold": "$fold(y, i)$ makes a tensor again of such a matrix.",
    "blocks": "$blocks(x, s)$ is a stack of the blocks of size $s$, padded with zeros.",
    "unblocks": "$unblocks(y, s)$ joins them to a matrix of size $s$.",
    "bands": "$bands(x, k)$ is a stack of blocks of whole rows: $k$ equal ones, those of the heights $k$, or one for none.",
    "unbands": "$unbands(y, k)$ joins them again.",
    "eigh": "$eigh(x)$ gives the eigenvalues, rising, as a row, and the eigenvectors.",
    "qr": "$qr(x)$ gives the reduced factors.",
    "svd": r"$svd(x)$ gives $U$, a falling row $s$ and $V$, with $x = (U \odot s) V^{\top}$.",
    "solve": "$solve(a, b)$ is the $x$ with $a x = b$; a third argument names the triangle of $a$ that is read.",
    "argsort": "$argsort(x)$ gives the positions of a row's elements, from the smallest up.",
    "take": "$take(x, o)$ has the columns of $x$ in the order $o$.",
    "put": "$put(x, o, y)$ is $x$ with $y$ in the columns $o$.",
    "leading": "$leading(x, k)$ has the first $k$ columns.",
    "triu": "$triu(x)$ is the upper triangle.",
    "nesting": "$nesting(x)$ is 0 for one value, 1 for a tuple and 2 for a table.",
    "machine_eps": "$machine_eps(THETA)$ is the gap between 1 and the next number in the format of THETA.",
    "rand": "$rand(s)$ draws uniform numbers between 0 and 1, in the shape $s$.",
    "randn": "$randn(s)$ draws standard normal numbers, in the shape $s$.",
    "key": "A draw stays the same for as long as its second argument does.",
    **{
        name: f"${name}(x)$ rounds to that format, in which products then run."
        for name in ("bfloat16", "float16")
    },
}


def _sentence(text: str, param: str) -> str:
    text = re.sub(
        r"\$(\w+)\(",
        lambda m: rf"$\operatorname{{{m[1].replace('_', chr(92) + '_')}}}(",
        text,
    )
    return text.replace("(THETA", f"({param}").replace("THETA", f"${param}$")


def legend(used: Collection[str], param: str) -> list[str]:
    """A sentence for each notation in `used` that needs one, with formulas between `$`."""
    return [_sentence(text, param) for name, text in _MEANINGS.items() if name in used]
