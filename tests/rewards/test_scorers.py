from concurrent.futures import ThreadPoolExecutor

import pytest

from megaflow.rewards.answers.scorers import SCORERS, exact_match, gsm8k, last_number, math, scorer_of

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(
    ("response", "truth", "score"),
    [
        ("3 + 4 = 7.", "7", 1),
        ("7 is not it, 8 is", 7, 0),
        ("It costs $1,250.50!", 1250.5, 1),
        ("42.0", 42, 1),
        ("42", "42.0", 1),
        ("12-5", 5, 1),
        ("so x = -5", "-5", 1),
        ("1,2,3", 3, 1),
        ("half is .5", 0.5, 1),
        ("100 then\n\nnothing", "1 + 99\nA: 100", 1),
        ("10", "100", 0),
        ("-0.0", 0, 1),
        ("10,000,000,000,000,000", 1e16, 1),
        ("none", 0, 0),
    ],
)
def test_last_number(response, truth, score):
    assert last_number(response, truth)[0] == score


def test_gsm8k_needs_its_marker():
    assert [gsm8k(text, "1,000")[0] for text in ("so #### 1000 eggs, 2 left", "1000", "#### 10")] == [1, 0, 0]


@pytest.mark.parametrize("scorer", [name for name in SCORERS if name != "reasoning_gym"])  # its truths are tasks
@pytest.mark.parametrize("truth", [42, 42.0, "42", " 42.0 "])
def test_a_number_is_the_same_truth_in_any_type(scorer, truth):
    form = {"gsm8k": "#### {}", "last_number": "{}", "exact_match": "{}"}.get(scorer, r"Answer: $\boxed{{{}}}$")
    right, also_right, wrong = (SCORERS[scorer].judge(form.format(answer), truth) for answer in ("42", "42.0", "420"))
    assert (right, also_right, wrong) == ((True, "42"), (True, "42"), (False, "420"))


def test_exact_match_is_exact():
    pairs = [(" 北京\n", "北京"), ("paris", "Paris"), ("3.1", "3.10"), ("7", "007")]
    assert [exact_match(*pair)[0] for pair in pairs] == [True, False, False, False]


@pytest.mark.parametrize(
    ("response", "truth", "is_right"),
    [
        (r"Thus \boxed{0.5}.", r"\frac{1}{2}", True),
        (r"\boxed{\sqrt{8}}", r"2\sqrt2", True),
        (r"\boxed{1 + x^2 + 2x}", "(x+1)^2", True),
        ("Answer: 34", "34", True),
        (r"\boxed{\frac13}", r"It is $\boxed{\dfrac{1}{3}}$.", True),
        (r"\boxed{\frac{1}{3}}", r"\frac{1}{2}", False),
        (r"\boxed{\frac{", "1", False),
        ("", "0", False),
    ],
)
def test_math(response, truth, is_right):
    assert math(response, truth)[0] == is_right


def test_math_off_the_main_thread():
    with ThreadPoolExecutor() as threads:
        assert threads.submit(math, r"\boxed{0.25}", r"\frac14").result()[0]


def test_verls_data_sources_have_their_scorers():
    sources = ["openai/gsm8k", "lighteval/MATH", "math_dapo", "aime_2024", "exact_match", "toy"]
    assert list(map(scorer_of, sources)) == ["gsm8k", "math_boxed", "math_dapo", "math_dapo", "exact_match", None]


def test_exact_match_takes_any_spelling_of_an_accent_or_a_space():
    judge = SCORERS["exact_match"].judge
    assert judge("S\u00e3o Paulo", "Sa\u0303o\xa0Paulo")[0] and judge("Sa\u0303o\xa0Paulo", "S\u00e3o Paulo")[0]
    assert not judge("Sao Paulo", "S\u00e3o Paulo")[0]
