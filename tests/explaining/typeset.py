"""`make typeset`: the catalogue through pdfLaTeX, as `explain --latex` gives it.

It fails on an error, a missing glyph, or anything that runs over the page's edge.
"""

import argparse
import re
import shutil
import subprocess
import sys
from pathlib import Path

from tqdm import tqdm

import optgen.specs

FAULT = re.compile(
    r"^(?:!|Overfull|Missing character|.*Warning: Command).*", re.MULTILINE
)
MARK = "Now setting: "


def sources(name):
    """A spec or a patch in full, and where that is shorter, with its default switches."""
    spec = getattr(optgen.specs, name)
    full, short = spec.explain().latex, spec.explain(defaults=True).latex
    yield name, full
    if short.partition("\n%")[0] != full.partition("\n%")[0]:
        yield f"{name} with its defaults", short


def faults(algorithms, folder, options="10pt"):
    """What pdfLaTeX objects to, each with the label of its algorithm."""
    body = (f"\\typeout{{{MARK}{label}}}\n{latex}\n" for label, latex in algorithms)
    head = f"\\documentclass[{options}]{{article}}\n\\usepackage{{amsmath}}\n\\begin{{document}}"
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "algorithms.tex").write_text(
        "\n".join([head, *body, "\\end{document}\n"]), encoding="utf-8"
    )
    command = [
        "pdflatex",
        "-interaction=batchmode",
        "-no-shell-escape",
        "algorithms.tex",
    ]
    done = subprocess.run(command, cwd=folder, capture_output=True)
    log = (folder / "algorithms.log").read_text(errors="replace")
    found = [
        f"{part.splitlines()[0]}: {fault}"
        for part in f"The preamble\n{log}".split(MARK)
        for fault in FAULT.findall(part)
    ]
    return found or ["pdflatex failed"] * bool(done.returncode)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=dir(optgen.specs))
    parser.add_argument("--out", type=Path, default=Path("build/typeset"))
    options = parser.parse_args()
    if not shutil.which("pdflatex"):
        sys.exit("pdflatex is missing; on Debian, install texlive-latex-base")
    algorithms = [
        x for name in tqdm(options.names, disable=None) for x in sources(name)
    ]
    found = faults(algorithms, options.out)
    print(
        *found,
        f"{len(algorithms)} algorithms are in {options.out / 'algorithms.pdf'}",
        sep="\n",
    )
    return bool(found)


if __name__ == "__main__":
    sys.exit(main())
