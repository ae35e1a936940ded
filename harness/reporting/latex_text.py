"""Any text as LaTeX that prints it, with no package, and how wide that will be."""

import re
import unicodedata

from cilbench.reporting.cells import MISSING, TIMES

_SPECIAL = (
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {character: f"{{{character}}}" for character in "[]*"}  # after a line break they would be its options
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "`": r"\textasciigrave{}", '"': r"\texttt{\char34}"}
    | {MISSING: "--", "\N{EM DASH}": "---", "†": r"$^\dagger$", "‡": r"$^\ddagger$", "°": r"$^\circ$"}
    | {"±": r"$\pm$", TIMES: r"$\times$", "\N{MINUS SIGN}": "$-$", "≤": r"$\leq$", "≥": r"$\geq$", "≈": r"$\approx$"}
    | {"→": r"$\to$", "←": r"$\gets$", "↑": r"$\uparrow$", "↓": r"$\downarrow$", "·": r"$\cdot$", "∞": r"$\infty$"}
    | {"²": "$^2$", "³": "$^3$", "\N{SCRIPT SMALL L}": r"$\ell$", "ς": r"$\varsigma$"}
    | dict(zip("\u2018\u2019\u201c\u201d", ("`", "'", "``", "''"), strict=True))
    | {letter: letter for letter in "ßæÆœŒøØłŁ\N{LATIN SMALL LETTER DOTLESS I}§"}
)
_ACCENTS = dict(
    zip("\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0323\u0327", "`'^~=u.\"rHvdc", strict=True)
)
_GREEK_CAPITALS = ("GAMMA", "DELTA", "THETA", "LAMBDA", "XI", "PI", "SIGMA", "UPSILON", "PHI", "PSI", "OMEGA")
_LIKE_LATIN = {"RHO": "P", "CHI": "X", "ETA": "H"}

# Upper bounds in ems for Computer Modern, which is wider than the Times of most conferences.
_EMS = (
    dict.fromkeys(".,:;!'il[]|", 0.28)
    | dict.fromkeys(" -fjI", 0.36)
    | dict.fromkeys("()rst", 0.4)
    | dict.fromkeys("cez†", 0.45)
    | dict.fromkeys(f"0123456789ago*/${MISSING}", 0.5)
    | dict.fromkeys("bdhknpquvxySJ", 0.56)
    | dict.fromkeys("BCEFLPTZw", 0.73)
    | dict.fromkeys("#%mΔ", 0.84)
    | dict.fromkeys("MW\N{EM DASH}", 1.03)
)
_OTHER_EMS, _BOLD = 0.79, 1.16


def escape(text: str) -> str:
    text = re.sub(r"(^|[ \[])-(?=\d+\.\d)", "\\1\N{MINUS SIGN}", unicodedata.normalize("NFC", text))
    return "".join("-{}" if text[at : at + 2] == "--" else _character(character) for at, character in enumerate(text))


def flowing(text: str) -> str:
    """For a paragraph: a word too long for the end of a line may break anywhere."""
    words = unicodedata.normalize("NFC", text).split()
    return " ".join(r"\hspace{0pt}".join(map(escape, word)) if ems(word) > 12 else escape(word) for word in words)


def ems(text: str, bold: bool = False) -> float:
    def width(character: str) -> float:
        if "Umathcode" in _character(character):
            return ems(_code_point(character))
        return _OTHER_EMS if character == "-" and text.startswith("-") else _EMS.get(character, _OTHER_EMS)

    return sum(map(width, unicodedata.normalize("NFC", text))) * (_BOLD if bold else 1)


def _character(character: str) -> str:
    if character in _SPECIAL:
        return _SPECIAL[character]
    if character.isspace() or unicodedata.category(character) in ("Cc", "Cf"):
        return " "
    if character.isascii():
        return character
    letter, *marks = list(unicodedata.normalize("NFKD", character))
    if letter.isascii() and letter.isalpha() and all(mark in _ACCENTS for mark in marks):
        for mark in marks:
            letter = f"\\{_ACCENTS[mark]}{{{letter}}}"
        return letter
    greek = re.fullmatch(r"GREEK (SMALL|CAPITAL) LETTER (\w+)", unicodedata.name(letter, ""))
    if greek and "\N{GREEK CAPITAL LETTER ALPHA}" <= letter <= "ω":
        name = greek[2].replace("LAMDA", "LAMBDA")
        if greek[1] == "SMALL":
            return "$o$" if name == "OMICRON" else f"$\\{name.lower()}$"
        return f"$\\{name.title()}$" if name in _GREEK_CAPITALS else _LIKE_LATIN.get(name, name[0])
    # pdflatex has no font for it. XeLaTeX and LuaLaTeX may.
    return rf"\ifdefined\Umathcode {character}\else{{}}{_code_point(character)}\fi{{}}"


def _code_point(character: str) -> str:
    return f"(U+{ord(character):04X})"
