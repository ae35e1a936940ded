"""Figures as LaTeX floats, and the two-column document that shows a paper's tables and figures together."""

import logging
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from matplotlib.figure import Figure

from cilbench.files import write_bytes, write_text
from cilbench.protocols.errors import Failure
from cilbench.reporting.latex import COLUMN_POINTS, TEXT_POINTS, label_text
from cilbench.reporting.latex_text import flowing
from cilbench.reporting.plots import save_figures

log = logging.getLogger(__name__)

_IMAGES_IN_A_FLOAT = 4
_DOCUMENT = r"""\documentclass[10pt,twocolumn]{article}
\usepackage[textwidth=%dpt,textheight=8.875in,columnsep=%dpt]{geometry}
\usepackage{booktabs,graphicx}
\extrafloats{200}
\setcounter{topnumber}{9}\setcounter{dbltopnumber}{9}\setcounter{totalnumber}{9}
\renewcommand{\topfraction}{1}\renewcommand{\dbltopfraction}{1}\renewcommand{\textfraction}{0}
\begin{document}
\twocolumn[\section*{\centering %s}\bigskip]\null
%s
\end{document}
"""


def save_figure_float(drawn: Sequence[Figure], caption: str, label: str, stem: Path) -> Path:
    """Writes each figure as PDF and PNG, and the LaTeX file that includes them, whose path it returns."""
    names = [stem.name + f".{number}" * (len(drawn) > 1) for number in range(1, len(drawn) + 1)]
    save_figures(zip(names, drawn, strict=True), stem.parent)
    kind, width = ("figure", r"\columnwidth") if len(names) == 1 else ("figure*", r"0.48\textwidth")
    floats = []
    for start in range(0, len(names), _IMAGES_IN_A_FLOAT):
        images = [
            rf"\includegraphics[width={width}]{{{name}.pdf}}" for name in names[start : start + _IMAGES_IN_A_FLOAT]
        ]
        words = r"\caption{Continued.}" if start else rf"\caption{{{flowing(caption)}}}\label{{{label_text(label)}}}"
        top = [rf"\begin{{{kind}}}[tp]", r"\centering\setlength{\emergencystretch}{6em}"]
        floats.append("\n".join([*top, *images, words, rf"\end{{{kind}}}", ""]))
    write_text(path := stem.with_name(f"{stem.name}.tex"), "".join(floats))
    return path


def save_document(title: str, inputs: Sequence[Path], path: Path) -> list[Path]:
    """The inputs lie beside it. It is compiled too, if pdflatex is there."""
    body = "\n".join(rf"\input{{{each.name}}}" for each in inputs)
    write_text(path, _DOCUMENT % (TEXT_POINTS, TEXT_POINTS - 2 * COLUMN_POINTS, flowing(title), body))
    pdf = path.with_suffix(".pdf")
    pdf.unlink(missing_ok=True)
    if not shutil.which("pdflatex"):
        log.info("pdflatex is not installed, so %s was not compiled", path)
        return [path]
    with TemporaryDirectory() as scratch:
        words = ["pdflatex", "-no-shell-escape", "-halt-on-error", f"-output-directory={scratch}", path.name]
        result = subprocess.run(words, cwd=path.parent, stdin=subprocess.DEVNULL, capture_output=True)
        if result.returncode:
            causes = [line for line in result.stdout.decode(errors="replace").splitlines() if line.startswith("!")]
            raise Failure(f"the files are written, but pdflatex could not compile {path}: {' '.join(causes[:1])}")
        write_bytes(pdf, Path(scratch, pdf.name).read_bytes())
    return [path, pdf]
