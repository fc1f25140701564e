"""How an algorithm reads, and that TeX and notebooks can set it."""

import re
import shutil

import pytest

import optgen.specs
from optgen.explaining.display import listing_of
from optgen.explaining.layout import for_paper
from optgen.explaining.settings import checked
from optgen.language.reader import read_spec
from optgen.specs import SOAP, AdamW, Kron, MuonAdamW
from tests.compiler.helpers import PLAIN, load
from tests.explaining.typeset import faults
from tests.support import WIDE

COMMANDS = (
    """Delta Gamma Lambda Omega Phi Pi Psi Sigma Theta Upsilon Xi acute alpha arctan
backslash bar begin beta biggl biggr breve cdot cdots check chi cos ddot delta displaystyle dot
end epsilon eta exp frac gamma ge gets grave hat infty iota kappa lVert lambda langle lceil
ldots le left lfloor log lvert mathbf mathbin mathcal mathit mathrm max min mu nabla ne nolimits
nu odot omega operatorname phi pi psi quad rVert rangle rceil rfloor rho right rvert sigma sim
sin sqrt tanh tau text theta tilde times top upsilon wedge xi zeta""".split()
)
"""Those that MathJax 3 and KaTeX both know with no extension, in a formula of any length."""
AWKWARD = r"""
def _(x, größe):
    return x * größe + tanh(x) ** 2 + cos(x) / 3

@optimizer(paper="50% of\n\\end{document} $ & ^^M #1 速度")
def Größe_速度(
    w, dw, step, m̂=State("a$b"), __=State("%"), θ=State("c"),
    *, β1=0.9, lr=0.1, η=2, 速度=1e-300, ω_long=1.5e300, mode="$\\input{x}_%#&^~}{ '`\"<é😀\n",
    an_exceedingly_long_name_that_goes_on_and_on_and_on_and_on_and_on_and_on_and_on_and_on=3,
    WWWWWWWWWWWWWWWWWWWWWWWWWWWWWWWWWWWWWWWWWWWWWWWWWWWWWWWWWWWW=4,
):
    a = an_exceedingly_long_name_that_goes_on_and_on_and_on_and_on_and_on_and_on_and_on_and_on * dw
    b = WWWWWWWWWWWWWWWWWWWWWWWWWWWWWWWWWWWWWWWWWWWWWWWWWWWWWWWWWWWW
    m̂ = β1 * m̂ + _(a, 速度) / _(dw, ω_long) if mode == "}$\\" else a / b
    __ = sqrt(LONG) / (LONG) + 2 ** (LONG) + (η if LONG > 0 else lr)
    θ = θ + __
DEEP
    w = w - lr * m̂ * θ
""".replace("LONG", " + ".join(f"{i}.5 * Abs(dw - m̂)" for i in range(14))).replace(
    "DEEP",
    "".join(f"{'    ' * i}if step > {i}:\n" for i in range(1, 30))
    + " " * 120
    + "θ = θ / (1 + lr * β1)",
)


def paper(spec, defaults=False, **settings):
    """`spec.explain(...).latex`, without the time that counting its costs takes."""
    fixed = checked(read_spec(spec), settings, defaults)
    return for_paper(listing_of(spec, fixed), [spec.conventions.paper])


def lines(latex):
    found = re.findall(r"^\\Line\{(\d+)\}\$\\displaystyle (.*)\$", latex, re.M)
    plain = r"\\textbf\{([a-z ]+)\}|\\mathit\{(.*?)\}|\\, |\\allowbreak |\\penalty\d+ "
    return [
        "  " * int(depth) + re.sub(plain, r"\1\2", text).replace("\\ ", " ")
        for depth, text in found
    ]


def test_adamw_is_as_its_paper_has_it():
    latex = AdamW.explain(amsgrad=False).latex
    assert lines(latex) == [
        r"for t = 1, 2, \ldots do",
        r"  g_t \gets \nabla \mathcal{L}_t(\theta_{t-1})",
        r"  m_t \gets \beta_1 m_{t-1} + (1 - \beta_1) g_t",
        r"  v_t \gets \beta_2 v_{t-1} + (1 - \beta_2) g_t^2",
        r"  \hat{m}_t \gets \frac{m_t}{1 - \beta_1^t}",
        r"  \hat{v}_t \gets \frac{v_t}{1 - \beta_2^t}",
        r"  u_t \gets \frac{\hat{m}_t}{\sqrt{\hat{v}_t} + \epsilon}",
        r"  \theta_t \gets (1 - \eta \lambda) \theta_{t-1} - \eta u_t",
    ]
    assert r"learning~rate~$\eta = 0.001$, $\beta_1 = 0.9$" in latex
    assert r"\textbf{Initial values:} $m_0 = 0$, $v_0 = 0$ " in latex


@pytest.mark.wide
def test_helpers_stay_functions_and_loops_stay_loops():
    soap = lines(paper(SOAP))
    assert r"function \operatorname{Refined}(statistic, basis)" in soap
    assert r"  (\_, vectors) \gets \operatorname{eigh}(-statistic)" in soap
    assert sum("each dimension" in line for line in lines(paper(Kron))) == 4
    muon = "\n".join(lines(paper(MuonAdamW, True, use_muon=True)))
    assert "NewtonSchulz" in muon
    assert not re.search(r"value|nesting|GramRounds|beta|_t \\gets \w+_t$", muon, re.M)


def assert_fits_a_notebook(formula):
    assert formula[0] == formula[-1] == "$" and "$" not in formula[1:-1].replace(
        r"\$", ""
    )
    assert "\\ " not in formula.replace("\\\\", "")
    unescaped = re.sub(r"\\\W|\\_", "", formula)
    assert set(re.findall(r"\\([A-Za-z]+)", unescaped)) <= set(COMMANDS)
    assert not re.search("[%#~\ue000-\uf8ff]", unescaped)
    # MathJax shows what stands in `\text` as it is.
    assert not re.search(r"\\text\{[^}]*[\\{]", formula)
    for line in unescaped.splitlines():
        for left, right in (("{", "}"), (r"\\left\b", r"\\right\b")):
            assert len(re.findall(left, line)) == len(re.findall(right, line)), line


@pytest.mark.parametrize("name", dir(optgen.specs)[:: 1 if WIDE else 24])
def test_a_notebook_can_set_the_catalogue(name):
    assert_fits_a_notebook(getattr(optgen.specs, name)._repr_latex_())


def test_names_and_strings_stay_text(tmp_path):
    with_mode = load(tmp_path, PLAIN.replace("eps=1e-8", "eps=1e-8, mode=''"))
    explanation = with_mode.explain(mode="}$\\ 100% 速")
    spec = load(tmp_path, AWKWARD)
    for formula in (spec._repr_latex_(), explanation._repr_latex_()):
        assert_fits_a_notebook(formula)
        assert r"\text{速}" in formula
    source = re.sub(r"^%.*", "", paper(spec), flags=re.M)
    assert r"\input" not in source and r"\end{document}" not in source
    assert source.replace("ß", "").isascii()


@pytest.mark.wide
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="there is no pdflatex")
def test_tex_sets_awkward_specs_and_would_report_a_fault(tmp_path):
    latex = paper(load(tmp_path, AWKWARD))
    assert faults([("awkward", latex)], tmp_path) == []
    wide = (
        latex.replace(r"\allowbreak", "")
        .replace("penalty700", "relax")
        .replace("=2000", "=10000")
    )
    assert "Overfull" in faults([("wide", wide)], tmp_path)[0]
    assert "Undefined" in faults([("wrong", r"$\mathbb{R}$")], tmp_path)[0]
