"""Decide whether two written answers are the same value.

Lists, tuples, intervals, matrices and relations are compared part by part. Only what is left, and is neither words nor
a numeral in another base, reaches math-verify's LaTeX parser, which would drop a base and reorder a word's letters.
SymPy then compares the two expressions exactly.

math-verify's own `parse` and `verify` are not used: they hide the parser's exceptions, drop letters that look like
units, and round to six places.
"""

import re
from collections.abc import Callable
from fractions import Fraction
from functools import lru_cache
from typing import Any

from megaflow.rewards.answers.notation import is_enclosed, nesting, quantity, spelling, split, tidied

LONGEST_ANSWER = 500  # characters
_DEEPEST_NESTING = 20

_COMMA = re.compile(r"[,;]")
_UNION = re.compile(r"\\cup(?![a-zA-Z])")
_EQUALS = re.compile(r"=|\\in(?![a-zA-Z])")
_INEQUALITY = re.compile(r"([<>≤≥])")
_PLUS_OR_MINUS = re.compile(r"\\pm(?![a-zA-Z])")
_MATRIX = re.compile(r"\\begin\{([pb]?matrix)\}((?:(?!\\begin).)*)\\end\{\1\}")
_MIRRORED = {">": "<", "≥": "≤"}

_VARIABLE = re.compile(r"(?:[a-zA-Z]|\\(?!pi|infty)[a-zA-Z]+)(?:_\{\w+\})?")
# What an answer may be called: "x", "a_1", "f(2)", "m+n", "(x,y)", "\angle ABC".
_NAME = re.compile(r"(?:_\{\w+\}|(?<=[a-zA-Z])\(\d+\)|[^\d<>≤≥!])++")
_WORDS = re.compile(r"[^\W\d_]{2,}|[^\W\d_]+(?:[ '][^\W\d_]+)+")
_COMMAND = re.compile(r"\\[a-zA-Z]+")
# Prose, a time of day or a ratio, a numeral with its base, and an approximation.
_NO_EXPRESSION = re.compile(r"\\text|:|(?:[\d)}]|[0-9A-F]{2})\s*_|\\approx|≈|\\[lc]?dots|\.\.\.")
_LONG_WORD = re.compile(r"[^\W\d_]{4}")

type _Comparison = Callable[[str, str], bool]

_DEEPEST_PARSED_NESTING = 8  # the parser's time grows steeply with it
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


def is_equivalent(answer: str, truth: str) -> bool:
    """Say whether an answer is the truth. It raises `ParseError` if that cannot be told."""
    if answer == truth:
        return True
    if max(len(answer), len(truth)) > LONGEST_ANSWER or nesting(answer) > _DEEPEST_NESTING:
        raise ParseError("it is too long, or nested too deeply")
    return _same(tidied(answer), tidied(truth))


def _same(answer: str, truth: str) -> bool:
    if not answer or not truth:
        return False
    answers = _members(answer)
    truths = _members(truth)
    if len(answers) != len(truths) and re.search(r"\d,\d{3}", answer + " " + truth):
        # "100,200" is one number, unless the other side is a list.
        answers = split(answer, _COMMA)
        truths = split(truth, _COMMA)
    names = {split(member, _EQUALS)[0] for member in truths if _EQUALS.search(member)}
    if len(names) > 1 and not all(map(_EQUALS.search, answers)):  # only the order says which is which
        return _in_order(answers, truths, _same_member)
    return _in_any_order(answers, truths, _same_member)


def _members(text: str) -> list[str]:
    """Return the members of a list or a set. One with a single `\\pm` counts as two."""
    if is_grouped(quantity(split(text, _EQUALS)[-1]).value) and len(split(text, _EQUALS)) <= 2:
        return [text]
    is_set = text.startswith(r"\{") and text.endswith(r"\}") and is_enclosed(text[1:])
    inside = text[2:-2].strip() if is_set else text
    members = []
    for member in split(inside or text, _COMMA):
        if len(_PLUS_OR_MINUS.findall(member)) == 1:
            members += [_PLUS_OR_MINUS.sub(sign, member) for sign in "+-"]
        else:
            members.append(member)
    return members


def _in_order(answers: list[str], truths: list[str], same: _Comparison) -> bool:
    return len(answers) == len(truths) and all(map(same, answers, truths))


def _in_any_order(answers: list[str], truths: list[str], same: _Comparison) -> bool:
    if len(answers) != len(truths):
        return False
    left = [*truths]
    for answer in answers:
        # A twin is tried first, since it needs no parser.
        candidates = sorted(left, key=lambda truth: spelling(truth) != spelling(answer))
        found = next((truth for truth in candidates if same(answer, truth)), None)
        if found is None:
            return False
        left.remove(found)
    return True


def _same_member(answer: str, truth: str) -> bool:
    if spelling(answer) == spelling(truth):
        return True
    answer_sides = split(answer, _EQUALS)
    truth_sides = split(truth, _EQUALS)
    if len(answer_sides) > 1 and len(truth_sides) > 1:
        return _same_equation(answer_sides, truth_sides)
    if len(answer_sides) > 1:
        *steps, last = answer_sides
        return _same(last, truth) and all(_NAME.fullmatch(step) or _same(step, last) for step in steps)
    if len(truth_sides) > 1:
        return len(truth_sides) == 2 and _is_one_name(truth_sides[0]) and _same(answer, truth_sides[1])
    if _INEQUALITY.search(answer + truth):
        return _same_inequality(answer, truth)
    return _same_structure(answer, truth)


def _is_one_name(text: str) -> bool:
    return bool(_NAME.fullmatch(text)) and not re.search(r"[-+*/^]|\\frac", text)


def _same_equation(answer: list[str], truth: list[str]) -> bool:
    if spelling(answer[0]) == spelling(truth[0]):
        return _same(answer[-1], truth[-1]) and (len(truth) == 2 or _in_order(answer, truth, _same))
    if len(answer) > 2 or len(truth) > 2 or not all(map(_is_expression, answer + truth)):
        return False
    return are_same_equation(answer, truth)


def _same_inequality(answer: str, truth: str) -> bool:
    chains = [_ascending(answer), _ascending(truth)]
    if len(chains[0]) > 1 and len(chains[1]) > 1:
        return chains[0][1::2] == chains[1][1::2] and _in_order(chains[0][::2], chains[1][::2], _same)
    inequality, other = (chains[0], truth) if len(chains[0]) > 1 else (chains[1], answer)
    interval = _as_interval(inequality)
    return interval is not None and _same_structure(interval, other)


def _ascending(text: str) -> list[str]:
    """Return an inequality's terms and signs in turn, with the least term first."""
    chain = split(text, _INEQUALITY)
    if all(sign in _MIRRORED for sign in chain[1::2]):
        return [_MIRRORED.get(part, part) for part in reversed(chain)]
    return chain


def _as_interval(chain: list[str]) -> str | None:
    if len(chain) == 3:
        chain = [r"-\infty", "<", *chain] if _VARIABLE.fullmatch(chain[0]) else [*chain, "<", r"\infty"]
    if len(chain) != 5 or not _VARIABLE.fullmatch(chain[2]) or not set(chain[1::2]) <= {"<", "≤"}:
        return None
    opening = "(" if chain[1] == "<" else "["
    closing = ")" if chain[3] == "<" else "]"
    return f"{opening}{chain[0]}, {chain[4]}{closing}"


def _same_structure(answer: str, truth: str) -> bool:
    answer_pieces = split(answer, _UNION)
    truth_pieces = split(truth, _UNION)
    if len(answer_pieces) > 1 or len(truth_pieces) > 1:
        return _in_any_order(answer_pieces, truth_pieces, _same)
    answer_shape, answer_entries = _entries(answer)
    truth_shape, truth_entries = _entries(truth)
    if answer_shape or truth_shape:
        return answer_shape == truth_shape and _in_order(answer_entries, truth_entries, _same)
    return _same_quantity(_unwrapped(answer), _unwrapped(truth))


def _entries(text: str) -> tuple[str, list[str]]:
    """Return the shape and entries of a matrix, a tuple or an interval. Anything else has no shape."""
    matrix = _MATRIX.fullmatch(text)
    if matrix:
        rows = [row.split("&") for row in matrix[2].split(r"\cr") if row.strip()]
        return str([len(row) for row in rows]), [entry.strip() for row in rows for entry in row]
    entries = split(text[1:-1], _COMMA) if is_enclosed(text) else []
    return (text[0] + text[-1], entries) if len(entries) > 1 else ("", [])


def _unwrapped(text: str) -> str:
    while is_enclosed(text) and text[0] + text[-1] in ("()", "{}"):
        text = text[1:-1].strip()
    return text


def _same_quantity(answer: str, truth: str) -> bool:
    """Compare two values, and their units if both have one."""
    given = quantity(answer)
    wanted = quantity(truth)
    if given.unit and wanted.unit and given.unit != wanted.unit:
        return False
    if spelling(given.value) == spelling(wanted.value):
        return True
    if _WORDS.fullmatch(given.value) and _WORDS.fullmatch(wanted.value):
        return spelling(given.value).casefold() == spelling(wanted.value).casefold()
    return _is_expression(given.value) and _is_expression(wanted.value) and are_equal(given.value, wanted.value)


def _is_expression(text: str) -> bool:
    is_a_word = text.isalpha() and len(text) > 2
    return not (is_a_word or _NO_EXPRESSION.search(text) or _LONG_WORD.search(_COMMAND.sub(" ", text)))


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
    if nesting(text) > _DEEPEST_PARSED_NESTING or _MISREAD.search(text):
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
