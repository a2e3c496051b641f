"""A reward from house rules, for English or Chinese text: no banned words, a complete last sentence, a fair length.

reward.custom_reward_function.path=examples/business_rules.py
'reward.custom_reward_function.reward_kwargs={banned_words:[cheap,"最便宜"],target_length:40}'
"""

import re
import unicodedata
from collections.abc import Sequence
from typing import Any

BANNED_WORDS = ("guaranteed", "risk-free", "stupid", "保证收益", "稳赚不赔", "笨蛋")

_HAN = "\u3400-\u9fff"
_WORD = re.compile(rf"[{_HAN}]|[^\W{_HAN}]+(?:['-][^\W{_HAN}]+)*")  # each Chinese character counts as one
_SENTENCE_END = re.compile(r"(?<![.])[.!?。][\"'\u201d\u2019)」』]*$")


def _folded(text: str) -> str:
    """Full-width letters and punctuation become their plain forms."""
    return unicodedata.normalize("NFKC", text).casefold().strip()


def _occurs(word: str, text: str) -> bool:
    """An English word must stand alone. Chinese has no spaces, so its words may be anywhere."""
    before, after = (r"(?<![a-z0-9])" * word[0].isascii(), r"(?![a-z0-9])" * word[-1].isascii())
    return re.search(before + re.escape(word) + after, text) is not None


def compute_score(
    data_source: str,
    solution_str: str,
    ground_truth: Any,
    banned_words: str | Sequence[str] = BANNED_WORDS,
    target_length: int = 50,
) -> dict[str, float]:
    """-1 with a banned word. Otherwise 0.5 for ending in a whole sentence, and up to 0.5 for the length."""
    text = _folded(solution_str)
    listed = [banned_words] if isinstance(banned_words, str) else banned_words
    banned = sum(_occurs(word, text) for word in {_folded(str(word)) for word in listed} - {""})
    words = len(_WORD.findall(text))
    is_complete = words > 0 and _SENTENCE_END.search(text) is not None
    length_bonus = 0.5 * min(words / target_length, 1.0)
    return {
        "score": -1.0 if banned else 0.5 * is_complete + length_bonus,
        "banned_words": banned,
        "complete_sentence": is_complete,
        "length_bonus": length_bonus,
    }
