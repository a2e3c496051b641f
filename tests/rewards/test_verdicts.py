"""What the built-in scorers pay for, asked by data source, as training and `eval` ask."""

import random
from fractions import Fraction

import numpy as np
import pytest

from megaflow.config.load import load_config
from megaflow.errors import UserError
from megaflow.rewards.load import load_reward
from megaflow.rewards.tally import Tally

pytestmark = pytest.mark.quick

MATH = "lighteval/MATH"
FORMS = {
    MATH: r"\boxed{%s}",
    "math": r"\boxed{%s}",
    "math_dapo": "Answer: %s",
    "aime24": "Answer: %s",
    "openai/gsm8k": "#### %s",
    "last_number": "It is %s.",
    "exact_match": "%s",
}


@pytest.fixture(scope="module")
def reward():
    return load_reward(load_config(None, []))


@pytest.fixture
def misjudged(reward):
    """The cases, each a source, a response, a truth and a score, that get another score."""
    return lambda cases: [case for case in cases if reward.built_in(*case[:3])["score"] != case[3]]


def test_an_unmarked_answer_earns_nothing(misjudged):
    responses = ["Hmm, maybe 41, or 42", "I give up after 42 tries", "<think>Try 40, then 42", "$42$", r"\boxed{42"]
    assert not misjudged((source, text, 42, 0) for source in (MATH, "math", "math_dapo") for text in responses)


@pytest.mark.parametrize("source", FORMS)
def test_reasoning_holds_no_answer(misjudged, source):
    right = FORMS[source] % 42
    wrong = FORMS[source] % 41
    scores = {
        f"<think>{right}": 0,
        f"<think>{right}</think>": 0,
        f"{right}</think>No idea": 0,
        f"<think>\n{right}\n</think>\n{wrong}": 0,
        f"<think>a</think><think>{right}": 0,
        f"[THINK]{right}[/THINK]": 0,
        f"<reasoning>{right}</reasoning>": 0,
        f"<think>{wrong}</think>{right}": 1,
        f"{wrong}\n</think>\n\n{right}": 1,
        f"{right}<think>{wrong}</think>": 1,
        f"{right}\n<think>{wrong}": 1,
    }
    assert not misjudged((source, text, 42, score) for text, score in scores.items())


def test_each_source_takes_the_last_of_its_marker(misjudged):
    scores = {  # under MATH, math_dapo and math
        r"\boxed{41}, then \boxed{42}": (1, 1, 1),
        r"\boxed{42} and \boxed{41}": (0, 0, 0),
        r"\boxed{42}, or rather \boxed{4": (0, 0, 0),
        r"$\boxed 42$": (1, 1, 1),
        r"\fbox{42}": (1, 1, 1),
        "Answer: 41\nAnswer: 42": (0, 1, 1),
        "Answer: 42\nAnswer: 41": (0, 0, 0),
        "Answer: 42\nAnswer:": (0, 0, 0),
        "\\boxed{42}\nAnswer: 41": (1, 0, 0),
        "Answer: 42\n\\boxed{41}": (0, 1, 0),
        "Answer: 41\n\\boxed{42}": (1, 0, 1),
        "**Final answer:** $42$.\nThat took 3 steps.": (0, 1, 1),
        "**Answer**: **42**": (0, 1, 1),
        "Answer:\n\\[\n\\boxed{42}\n\\]": (1, 1, 1),
        r"Answer: the sum is $\boxed{42}$.": (1, 1, 1),
        r"Answer: \boxed{41} or \boxed{42}": (1, 0, 0),
        r"Answer: \boxed{42} or 43": (1, 0, 0),
        r"Answer: not $\boxed{42}$": (1, 0, 0),
        r"Answer: -\boxed{42}": (1, 0, 0),
        r"Answer: \boxed{42}/5": (1, 0, 0),
        r"\boxed{42\text{ is wrong}}": (0, 0, 0),
        "### Final Answer:\nThe number of ways is:\n$$\\boxed{42}$$": (1, 1, 1),
        "Let me check the answer: 6*7 holds.\n\\boxed{42}": (1, 1, 1),
        "\\boxed{42}\nLet me check the answer: yes.": (1, 1, 1),
        "A wrong answer: 42\nSo it is \\boxed{41}": (0, 0, 0),
        "So the answer: 42": (0, 1, 1),
        "Final Answer: The final answer is $42$. I hope it is correct.": (0, 1, 1),
        "Answer: it is $42$ or 43": (0, 0, 0),
    }
    sources = MATH, "math_dapo_17k", "math"
    assert not misjudged(
        (source, text, 42, score) for text, row in scores.items() for source, score in zip(sources, row, strict=True)
    )


def test_a_heading_or_a_number_that_goes_on_is_no_gsm8k_answer(misjudged):
    wrong = ["3 Add up the eggs", "3 - Add up", "3. $x$ is", "3rd Step: add", "3.计算", "3、计算", "3\ufe0f\u20e3 Add"]
    wrong += ["3 and a half", "3 times 4"]
    scores = dict.fromkeys(wrong, 0) | dict.fromkeys(["3.", "3 times", "3 e-mails", "3 eggs a day"], 1)
    assert not misjudged(("gsm8k", f"#### {text}", 3, score) for text, score in scores.items())


SAME = [
    (r"\sqrt{2}", r"\sqrt{2}"),
    (r"10\%", "10"),
    ("10", r"10\%"),
    (r"12.5 \text{ percent}", r"12.50\%"),
    ("042", "42"),
    ("1{,}000", "1000"),
    ("1000000", r"1,\!000,\!000"),
    (r"\$1,250.50", "1250.5"),
    (r"1,000 \text{ feet}", "1000"),
    ("x = 1,000", "1000"),
    ("1e-3", "0.001"),
    (r"1.5\times10^{3}", "1500"),
    ("2^{10}", "1024"),
    ("2(3)", "6"),
    ("(-2)(3)", "-6"),
    (r"\frac42(0.5)", "1"),
    (r"2\lfloor 3.5\rfloor", "6"),
    (r"2\frac12", "2.5"),
    ("-2 1/2", r"-\dfrac{5}{2}"),
    (r"\frac{-1}{2}", "-.5"),
    (r"0.1\overline{6}", "1/6"),
    ("0.1+0.2", "0.3"),
    (r"0.5\pi", r"\frac\pi2"),
    (r"\frac{1}{\sqrt2}", r"\frac{\sqrt{2}}{2}"),
    ("2√3", "sqrt(12)"),
    (r"\sqrt{3+2\sqrt2}", r"1+\sqrt2"),
    (r"\sqrt[3]{8}", "2"),
    (r"\log_2 8", "3"),
    (r"\binom{5}{2}", "10"),
    (r"\sin 30^\circ", "0.5"),
    (r"\frac{1}{\tan x}", r"\cot x"),
    ("(1+i)^2", "2i"),
    ("2ba", "2ab"),
    ("da-bc", "ad-bc"),
    (r"5^{\text{th}}", "5"),
    ("(x-1)(x+1)", "x^2-1"),
    ("x(x+1)", "x^2+x"),
    ("2^{0.5}", r"\sqrt2"),
    (r"30^{\circ}", "30"),
    ("30 degrees", r"30^\circ"),
    (r"3\text{ m}", "3"),
    (r"3\,\mathrm{m}", r"3\text{ meters}"),
    (r"15\text{ square feet}", r"15\mbox{ ft}^2"),
    ("42 apples", "42"),
    ("52_{8}", "52_8"),
    (r"\text{Evelyn}", "evelyn"),
    ("C", r"\text{(C)}"),
    (r"4:30 \text{ p.m.}", r"\text{4:30 p.m.}"),
    ("x=3", "3"),
    ("3", "x=3"),
    ("m+n = 25+17 = 42", "42"),
    ("2x-y+3=0", "y=2x+3"),
    (r"2 \text{ and } 1", "1,2"),
    ("x=2 or x=1", r"\{1,2\}"),
    ("200, 100", "100,200"),
    (r"1-\sqrt2, 1+\sqrt2", r"1\pm\sqrt{2}"),
    (r"\left(3, 0.5\right)", r"(3,\frac12)"),
    ("(x,y)=(1,2)", "(1,2)"),
    (r"x\in[-2,7]", "[-2,7]"),
    (r"1<x\le2", "(1,2]"),
    (r"x \geq 3", r"[3,+\infty)"),
    ("3>x", "x<3"),
    (r"(3,\infty)\cup(-\infty,1)", r"(-\infty,1)\cup(3,\infty)"),
    (r"\begin{bmatrix}0.5\\2\end{bmatrix}", r"\begin{pmatrix} 1/2 \\ 2 \end{pmatrix}"),
]
DIFFERENT = [
    (r"2\sqrt{3}", "2"),
    ("2^{10}", "2"),
    ("3m", "3"),
    ("3 m", "3"),
    ("2ab", "2"),
    (r"2\mathrm{x}", "2"),
    ("2", "2t"),
    (r"3\text{ cm}", r"3\text{ m}"),
    (r"3\text{ cm}^2", r"3\text{ cm}"),
    (r"3\text{ ms}", r"3\text{ m}"),
    (r"\$5", r"5\text{ cents}"),
    (r"5\%", r"5^\circ"),
    (r"3\text{ million}", "3"),
    ("3 thousands", "3"),
    (r"3\text{ or more}", "3"),
    (r"3\text{i}", "3"),
    (r"4:30\text{ a.m.}", r"4:30\text{ p.m.}"),
    ("4:30", "2:15"),
    ("52_9", "52_8"),
    ("52_9", "52"),
    ("(101)_2", "101"),
    ("ABC_{16}", "BAC_{16}"),
    ("listen", "silent"),
    ("(listen)", r"\text{silent}"),
    ("on", "no"),
    ("ACB", "ABC"),
    ("R+r", "2r"),
    ("3.14159", r"\pi"),
    ("3.14159265358979323846264338327950288", r"\pi"),
    ("0.333333", r"\frac13"),
    ("0.3333333333333333333333", "1/3"),
    ("0.0000001", "0.0000002"),
    (r"\sqrt2\cdot10^{-40}", r"\sqrt3\cdot10^{-40}"),
    ("10^{20}+1", "10^{20}"),
    (r"10\%", "0.1"),
    (r"\frac1{10}", r"10\%"),
    ("41, 42", "42"),
    (r"41 \text{ or } 42", "42"),
    (r"42 \text{ or 41}", "42"),
    (r"42 \text{ (or 41)}", "42"),
    ("41=42", "42"),
    ("x=41, x=42", "42"),
    ("x=41, y=1,000", "1000"),
    (r"\pm 42", "42"),
    (r"\text{not } 42", "42"),
    (r"x \ne 42", "42"),
    ("x>42", "42"),
    ("2x+1=3", "3"),
    ("2 3", "5"),
    ("2 3", "6"),
    ("2 3", "23"),
    ("2(3)", "5"),
    ("1, 000", "1000"),
    ("100, 200", "100200"),
    ("5!", "5"),
    ("1/0", "2/0"),
    ("y=3", "x=3"),
    ("0=0", "x=3"),
    ("2, 1", "x=1, y=2"),
    ("(2,1)", "(1,2)"),
    ("[1,2)", "(1,2)"),
    ("x<3", r"x\le3"),
    ("1,1,2", "1,2,2"),
    (r"\infty", r"-\infty"),
    ("|x|", "x"),
    (r"\begin{pmatrix}1&2\end{pmatrix}", r"\begin{pmatrix}1\\2\end{pmatrix}"),
    (r"\begin{vmatrix}1&2\\3&4\end{vmatrix}", r"\begin{pmatrix}1&2\\3&4\end{pmatrix}"),
]


@pytest.mark.parametrize("source", [MATH, "math_dapo"])
@pytest.mark.parametrize(("pairs", "score"), [(SAME, 1), (DIFFERENT, 0)], ids=["same", "different"])
def test_only_the_same_value_is_right(misjudged, source, pairs, score):
    assert not misjudged((source, FORMS[source] % answer, truth, score) for answer, truth in pairs)


def test_a_decimal_is_a_fraction_only_if_it_is_exact(misjudged):
    draw = random.Random(0)
    cases = []
    for _ in range(200):
        value = Fraction(draw.randint(-99, 99), draw.randint(1, 40))
        decimal = f"{float(value):.{draw.randint(1, 12)}f}"
        truth = rf"\frac{{{value.numerator}}}{{{value.denominator}}}"
        cases.append((MATH, FORMS[MATH] % decimal, truth, Fraction(decimal) == value))
    assert not misjudged(cases)


def test_gsm8k_tells_answers_from_headings_and_expressions(misjudged):
    right = ["#### 18\n#### Explanation", "#### 18\n#### 2. Check", "#### 18\n#### Step 2", "#### 3\n#### 18"]
    right += ["####18.", "#### $18.00", "#### **18** eggs", r"#### \boxed{18}", "#### Answer: 18", "#### 18%"]
    wrong = ["#### Step 18: add up\n1 + 2", "#### 18. Add up", "#### 18) Add up", "#### Working\n18", "#### -18"]
    wrong += [f"#### 18{rest}" for rest in ("/5", "^2", "e3", "k", " million", " or 19", ", 19", "-19", " + 1 = 19")]
    wrong += ["#### 18\n#### 3/4", "#### 18 eggs, or maybe 19"]
    assert not misjudged(("gsm8k", text, 18, text in right) for text in right + wrong)


@pytest.mark.parametrize("source", ["last_number", "openai/gsm8k", MATH])
def test_numbers_in_latex_and_other_scripts(misjudged, source):
    wide = str.maketrans({character: chr(ord(character) + 0xFEE0) for character in "0123456789.,-"})
    values = {"1{,}000": 1000, r"1\,000": 1000, r"12,\!345": 12345, "1\N{THIN SPACE}000": 1000, "\N{EN DASH}5": -5}
    values |= {text.translate(wide): value for text, value in {"3.5": 3.5, "-5": -5, "1,000": 1000}.items()}
    assert not misjudged((source, FORMS[source] % text, value, 1) for text, value in values.items())
    assert not misjudged((source, FORMS[source] % text, part, 0) for text in values for part in (0, 5, 345))


@pytest.mark.parametrize("source", FORMS)
def test_a_list_of_truths_means_any_of_them(reward, misjudged, source):
    lists = ["3", "5"], (3, 5.0), np.array([3, 5])
    assert not misjudged((source, FORMS[source] % n, truths, n != 4) for n in (3, 4, 5) for truths in lists)
    for truths in [], ["3", None], [["3"]]:
        with pytest.raises(UserError, match=r"rows.jsonl, line 2: .*list"):
            reward.check_row("rows.jsonl, line 2", source, truths)


def test_gamma_is_a_letter_like_any_other(misjudged):
    pairs = (
        (r"\gamma + 1", r"1 + \gamma", True),
        (r"2\Gamma", r"\Gamma + \Gamma", True),
        (r"2\gamma", r"\Gamma + \Gamma", False),
    )
    assert not misjudged((MATH, FORMS[MATH] % answer, truth, is_right) for answer, truth, is_right in pairs)


def test_a_parsers_failure_is_counted_and_is_no_error(reward):
    garbage = [r"\frac{1}", "4 +* 2)", r"5\% \cdot 2", "9^{9^{9^9}}", "(9!)!", "(" * 200 + "1" + ")" * 200, "1+" * 400]
    readable = ["42", "41", r"\sqrt3"]
    verdicts = [reward.built_in(MATH, FORMS[MATH] % answer, 42) for answer in garbage + readable]
    assert [verdict["parse_failed"] for verdict in verdicts] == [1] * 7 + [0] * 3
    tally = Tally()
    tally.add(verdicts)
    assert (tally.means(), tally.failures) == ({"score": 0.1, "acc": 0.1, "parse_failed": 0.7}, {})


def test_no_jumble_of_latex_raises(reward):
    pieces = r"\frac \sqrt { } ( ) [ ] \{ \} , = < ≥ ^ _ - 1 0 . x \pm \cup \text{ \% \$ \\ ! | \in °".split()
    draw = random.Random(0)
    for _ in range(400):
        answer = "".join(draw.choices(pieces, k=draw.randint(1, 7)))
        truth = draw.choice(["42", "(7,8]", "x=42", "x<42", "7,8"])
        assert reward.built_in("math_dapo", f"Answer: {answer}", truth)["score"] == 0, answer


@pytest.mark.parametrize("source", [MATH, "math", "openai/gsm8k", "last_number", "exact_match"])
def test_degenerate_responses_score_nothing(reward, source):
    """At this length, a search that is quadratic would run into the tests' timeout."""
    reward.built_in(source, FORMS[source] % r"\sqrt2", 42)
    repeats = ["\\boxed{", "Answer:", "answer ", "#", "#### 1. a", "<think>", "</think>", "1", "1,", ",111", " ", "$"]
    for repeat in [*repeats, "{", "\\", "\n", "*", "\\text{a}", "\\text{a}/ "]:
        for count in 100_000 // len(repeat), 450 // len(repeat):
            for response in repeat * count, FORMS[source] % f"1 {repeat * count}?":
                assert reward.built_in(source, response, 42)["score"] == 0
