"""Newton-Schulz iterations, for Muon and its relatives."""

from sympy import Max, Min

from optgen import cast, nesting, norm

# Jordan et al., 2024. Each row has the a, b and c of one round.
ORIGINAL = ((3.4445, -4.775, 2.0315),)
# Tuned for five rounds, in the modded-nanogpt speedrun.
QUINTIC = (
    (4.0848, -6.8946, 2.927),
    (3.9505, -6.3029, 2.6377),
    (3.7418, -5.5913, 2.3037),
    (2.8769, -3.1427, 1.2046),
    (2.8366, -3.0525, 1.2012),
)
# Amsel et al., arXiv:2505.16932, with the safety factors 1.01 and 1.02, as timm has them.
POLAR_EXPRESS = (
    (8.237312490495555, -23.157747414558198, 16.680568411445915),
    (4.082441999064835, -2.893047735332586, 0.5252849256975648),
    (3.9263479922546582, -2.8547468034765298, 0.5318022422894988),
    (3.2982187133085143, -2.424541981026706, 0.48632008358844075),
    (2.2970369434552573, -1.63662558125903, 0.4002628455953627),
    (1.8763805351440397, -1.2347896577722228, 0.35891887501668385),
    (1.8564423485617974, -1.2132449880935525, 0.3568003487825883),
    (1.8749994008682747, -1.2499988017229169, 0.3749994008546422),
)
POLAR_EXPRESS_SAFER = (
    (8.156554524902461, -22.48329292557795, 15.878769915207462),
    (4.0429299351667245, -2.808917465908704, 0.5000178451051299),
    (3.8916678022926563, -2.7724841532176825, 0.5060648178503389),
    (3.285753657755658, -2.3681294933425394, 0.46449024233003117),
    (2.3005307116270983, -1.6111665557258408, 0.3833374427545273),
    (1.8631210546382593, -1.2042160621002727, 0.3421879560523383),
    (1.8382572152247512, -1.1779263289537742, 0.3396513038637379),
    (1.8749999923301852, -1.2499999836060613, 0.374999991275876),
)


def table_of(coefficients):
    if coefficients == "original":
        table = ORIGINAL
    elif coefficients == "quintic":
        table = QUINTIC
    elif coefficients == "polar_express":
        table = POLAR_EXPRESS
    elif coefficients == "polar_express_safer":
        table = POLAR_EXPRESS_SAFER
    else:
        table = coefficients if nesting(coefficients) == 2 else (coefficients,)
    return table


def check_newton_schulz(coefficients, steps, dtype, gram):
    """Called at the top of a spec, it lets the constructor refuse bad settings."""
    table = table_of(coefficients)
    assert nesting(table) == 2 and len(table[0] if nesting(table) == 2 else ()) == 3, (
        "the Newton-Schulz coefficients must be (a, b, c), a table of such rows, original, "
        f"quintic, polar_express or polar_express_safer, not {coefficients}"
    )
    assert 0 <= steps < 100
    assert dtype in ("bfloat16", "float16", "float32")
    assert not (gram and dtype == "bfloat16"), (
        "the Gram form of Newton-Schulz is unstable in bfloat16; use float16 or float32"
    )


def bfloat16_norm(x, eps, safety_factor=1):
    """Each matrix's norm, at least `eps`. It is summed in float32, and rounded once."""
    size = safety_factor * norm(cast(x, "float32"), dim=(-1, -2))
    return cast(Max(size, eps), "bfloat16")


def quintic(x, a, b, c):
    """Takes each singular value s of `x` to a s + b s**3 + c s**5."""
    gram = x @ x.T
    return a * x + (b * gram + c * (gram @ gram)) @ x


def gram_rounds(x, table, start, count):
    """`count` rounds, at least one, on the square R = x @ x.T, whose factors gather in Q."""
    R = x @ x.T
    a, b, c = table[Min(start, len(table) - 1)]
    Z = b * R + c * (R @ R)
    first_a, Q = a, Z  # The product so far is first_a * I + Q.
    for i in range(count - 1):
        a = table[Min(start + i, len(table) - 1)][0]
        W = a * R + R @ Z
        R = a * W + Z @ W
        a, b, c = table[Min(start + i + 1, len(table) - 1)]
        Z = b * R + c * (R @ R)
        Q = first_a * Z + (a * Q + Q @ Z)
        first_a = first_a * a
    return first_a * x + Q @ x


def newton_schulz(
    x, tall, coefficients="original", steps=5, eps=1e-7, dtype="bfloat16", gram=False,
    safety_factor=1,
):
    """Each matrix in the last two dimensions of `x`, near its closest semi-orthogonal one.

    Args:
        tall: whether they have more rows than columns; it only decides the cost
        coefficients: (a, b, c), a table of them whose last row repeats, or a table's name
        eps: the least norm that a matrix is divided by
        dtype: that of the products: "bfloat16", "float16", or "float32" for at least that
        gram: iterate on the small square x @ x.T, which is quicker for long matrices
        safety_factor: multiplies the norm that a matrix is divided by
    """
    check_newton_schulz(coefficients, steps, dtype, gram)
    table = table_of(coefficients)
    if dtype == "bfloat16":
        x = cast(x, "bfloat16")
        x = x / bfloat16_norm(x, eps, safety_factor)
    else:
        x = x / Max(safety_factor * norm(x, dim=(-1, -2)), eps)
        if dtype == "float16":
            x = cast(x, "float16")
    if tall:  # Only now, as a norm is several times as slow across the memory's order.
        x = x.T
    if gram:
        # R is formed again after two rounds, before rounding makes it indefinite.
        if steps >= 1:
            x = gram_rounds(x, table, 0, Min(steps, 2))
        if steps >= 3:
            x = gram_rounds(x, table, 2, steps - 2)
    else:
        for i in range(steps):
            a, b, c = table[Min(i, len(table) - 1)]
            x = quintic(x, a, b, c)
    return x.T if tall else x
