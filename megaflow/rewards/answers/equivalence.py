"""Decide whether two written answers are the same value.

Lists, tuples, intervals, matrices and relations are compared part by part. Only what is left, and is neither words nor
a numeral in another base, reaches the parser, which would drop a base and reorder a word's letters.
"""

import re
from collections.abc import Callable

from megaflow.rewards.answers.expressions import ParseError, are_equal, are_same_equation, is_grouped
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
