"""Compare two expressions exactly, with math-verify's LaTeX parser and SymPy.

math-verify's own `parse` and `verify` are not used: they hide the parser's exceptions, drop letters that look like
units, and round to six places.
"""

import re
from fractions import Fraction
from functools import lru_cache
from typing import Any

from megaflow.rewards.answers.notation import nesting

_DEEPEST_NESTING = 8  # the parser's time grows steeply with it
_LARGEST_EXPONENT = 100_000
_MOST_DIGITS = 100_000

_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}(?:(?:,\d{3})+|(?: \d{3})+)(?:\.\d+)?")
_DECIMAL = re.compile(r"(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d{1,3})?")
_REPEATING = re.compile(r"(\d*)\.(\d*)\\overline\{(\d+)\}")
_FRACTION = re.compile(r"(?:(\d+) ?)?\\frac ?\{(\d+)\} ?\{(\d+)\}|(?:(\d+) )?(\d+) ?/ ?(\d+)")
_POINT = re.compile(r"\d*\.\d+")
_MIXED_NUMBER = re.compile(r"(?<![\d.])(\d+) ?(\\frac\{\d+\}\{\d+\})")
# An integer that may be, or may end, the first of two factors. Scripts such as x_{1} and \sin^{-1} stay as they are.
_FIRST_FACTOR = re.compile(r"(?<!\d)(?<![_^]\{)(?<!\^\{-)\d++(?= ?[()\[{}|\\])")
_CALCULUS = re.compile(r"\\int|\\frac\{d[^{}]*\}\{d")
_LETTER_D = re.compile(r"(?P<command>\\[a-zA-Z]+)|d(?= ?[a-zA-Z\\])")
# The parser's grammar for OmegaConf's release of antlr lacks both gammas, so rare letters take their place.
_GAMMA = re.compile(r"\\(gamma(?![a-zA-Z])|Gamma(?![a-zA-Z]| ?[({]))")
_FOR_GAMMA = {"gamma": r"\varsigma", "Gamma": r"\varpi"}
_DEGREES = re.compile(r"(\d+(?:\.\d+)?) ?°")
# The parser would multiply numbers that stand side by side, and reads "1E5" inexactly.
_MISREAD = re.compile(r"\d [\d.]|\dE[-+]?\d|\.\d+\.")


class ParseError(Exception):
    """An expression could not be read or evaluated, so nobody knows whether it is right."""


def is_grouped(text: str) -> bool:
    """Say whether the text is one number, with its thousands set apart."""
    return bool(_GROUPED.fullmatch(text))


def are_equal(answer: str, truth: str) -> bool:
    """Say whether two tidied expressions have exactly the same value. Plain numbers need no parser."""
    numbers = _rational(answer), _rational(truth)
    if None not in numbers:
        return numbers[0] == numbers[1]
    first = _parsed(answer)
    second = _parsed(truth)
    try:
        return bool(first == second) or _is_zero(first - second)
    except Exception as error:  # SymPy has any number of ways to say that this is not mathematics
        raise ParseError(f"{answer} cannot be compared with {truth}") from error


def are_same_equation(answer: list[str], truth: list[str]) -> bool:
    """Say whether one equation, given as its two sides, is a constant multiple of the other."""
    sides = [_parsed(side) for side in (*answer, *truth)]
    try:
        first = sides[0] - sides[1]
        second = sides[2] - sides[3]
        if not first.free_symbols or first.free_symbols != second.free_symbols:
            return False
        ratio = (first / second).simplify()
        return bool(ratio.is_number and ratio.is_finite and ratio.is_zero is False)
    except Exception as error:
        raise ParseError(f"{answer} cannot be compared with {truth}") from error


def _rational(text: str) -> Fraction | None:
    if is_grouped(text):
        return Fraction(text.replace(",", "").replace(" ", ""))
    sign = -1 if text.startswith("-") else 1
    digits = text[1:].lstrip() if text.startswith(("-", "+")) else text
    if _DECIMAL.fullmatch(digits):
        return sign * Fraction(digits)
    repeating = _REPEATING.fullmatch(digits)
    if repeating:
        whole, once, period = repeating.groups()
        tail = Fraction(int(period), (10 ** len(period) - 1) * 10 ** len(once))
        return sign * (Fraction(f"0{whole}.{once}0") + tail)
    fraction = _FRACTION.fullmatch(digits)
    if not fraction:
        return None
    whole, numerator, denominator = fraction.groups()[:3] if fraction[2] else fraction.groups()[3:]
    return sign * (int(whole or 0) + Fraction(int(numerator), int(denominator))) if int(denominator) else None


@lru_cache(maxsize=256)
def _parsed(text: str) -> Any:
    # These are outside the `try`, since a broken installation is an error and not a wrong answer.
    import sympy
    from latex2sympy2_extended.latex2sympy2 import ConversionConfig, latex2sympy

    number = _rational(text)
    if number is not None:
        return sympy.Rational(number.numerator, number.denominator)
    if nesting(text) > _DEEPEST_NESTING or _MISREAD.search(text):
        raise ParseError(f"{text} is not one expression")
    config = ConversionConfig(lowercase_symbols=False)
    try:
        tree = latex2sympy(_explicit(text), is_real=True, normalization_config=None, conversion_config=config)
        _check_size(tree)
        value = tree.xreplace({sympy.Symbol("i", real=True): sympy.I}).doit()
    except Exception as error:  # the parser raises plain exceptions
        raise ParseError(f"{text} cannot be parsed") from error
    if not isinstance(value, sympy.Expr) or value.has(sympy.nan, sympy.zoo):
        raise ParseError(f"{text} has no value")
    return value


def _explicit(text: str) -> str:
    """Write out mixed numbers, degrees and decimals, so that the parser makes exact values of them."""
    text = _GAMMA.sub(lambda gamma: _FOR_GAMMA[gamma[1]], text)
    text = _MIXED_NUMBER.sub(r"(\1+\2)", text)
    text = _DEGREES.sub(r"(\\frac{\1\\pi}{180})", text)
    if not _CALCULUS.search(text):  # the parser takes the product "da" for a differential
        text = _LETTER_D.sub(lambda match: match["command"] or "{d}", text)
    text = _POINT.sub(_as_fraction, text)
    # The parser adds an integer to any number after it, so that 2(3) would be 5. It multiplies a power.
    return _FIRST_FACTOR.sub(r"\g<0>^{1}", text)


def _as_fraction(decimal: re.Match[str]) -> str:
    value = Fraction(decimal[0])
    return rf"(\frac{{{value.numerator}}}{{{value.denominator}}})"


def _check_size(tree: Any) -> None:
    """Refuse a tower of powers or factorials, from the inside out, before anything tries to write its digits."""
    import sympy

    for node in sympy.postorder_traversal(tree):
        if isinstance(node, sympy.Pow):
            counts = [node.exp]
        elif isinstance(node, sympy.factorial | sympy.binomial | sympy.gamma | sympy.exp):
            counts = list(node.args)
        else:
            continue
        if any(count.is_number and abs(count.evalf()) > _LARGEST_EXPONENT for count in counts):
            raise OverflowError("an exponent or a factorial is too large")
        size = abs(node.evalf()) if node.is_number else 0
        if size and abs(sympy.log(size, 10).evalf()) > _MOST_DIGITS:
            raise OverflowError("a power has too many digits")


def _is_zero(difference: Any) -> bool:
    """Say whether an expression is provably zero. A value at one point rules most out, and sooner than a proof."""
    import sympy

    if difference.is_Number:
        return bool(difference == 0)
    symbols = sorted(difference.free_symbols, key=str)
    point = {symbol: sympy.Rational(7 + 4 * place, 13) for place, symbol in enumerate(symbols)}
    size = abs(difference.evalf(30, subs=point))
    if size.is_Float and size > 1e-20:
        return False
    return difference.equals(0) is True
