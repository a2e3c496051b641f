"""What a reward function gets of the run's judge. It runs in the reward's workers."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from megaflow.errors import InfrastructureError
from megaflow.rewards.answers.markers import split_leading_reasoning

type Question = str | Sequence[Mapping[str, Any]]

_MARKS = " \t*_`\"'()[]"
_VERDICT = r"(verdict|judge?ment|decision|conclusion|result|assessment|evaluation|score|rating|grade|choice|answer)"
_VERDICT_LABEL = re.compile(
    rf"(so |thus |therefore |in )?(here is )?((my|the|final|overall) )*({_VERDICT}|overall|summary|short)"
    r"( on (the|this) \w+)?( is| would be)?"
)
_LABEL_OF_OTHERS_WORDS = re.compile(r"\b(response|reference|expected|example|quote|truth|says|said)\b")


class _Statement(NamedTuple):
    """A line that is one of the choices, in the judge's own words."""

    line: int
    choice: str
    is_called_verdict: bool  # or it opens the reply alone, which is as good


class UnreadableReply(ValueError):
    """The judge has not said one of the things that it was to choose from."""


class JudgeClient:
    def __init__(self, address: str) -> None:
        self.address = address

    async def ask(self, question: Question, **options: Any) -> str:
        """Return the judge's reply to a text or to messages. The options are OpenAI's, and it is greedy by default."""
        text, _ = await self._reply(question, options)
        return text

    async def choose[Value](self, question: Question, choices: Mapping[str, Value], **options: Any) -> Value:
        """Return the value of the choice that is the judge's last line, or raise `UnreadableReply`."""
        text, is_cut_off = await self._reply(question, options)
        asked = question if isinstance(question, str) else "\n".join(str(each.get("content")) for each in question)
        return choices[read_choice(text, list(choices), is_cut_off, asked)]

    async def _reply(self, question: Question, options: dict[str, Any]) -> tuple[str, bool]:
        import aiohttp

        messages = [{"role": "user", "content": question}] if isinstance(question, str) else list(question)
        body = {"messages": messages, "temperature": 0} | options
        try:
            async with (
                aiohttp.ClientSession(timeout=aiohttp.ClientTimeout()) as session,  # the reward has a limit of its own
                session.post(f"http://{self.address}/v1/chat/completions", json=body) as response,
            ):
                reply = await response.json()
        except aiohttp.ClientConnectionError as error:
            raise InfrastructureError("the judge could not be reached") from error
        if "error" in reply:
            raise RuntimeError(f"the judge refused a request: {reply['error']['message']}")
        (choice,) = reply["choices"]
        return choice["message"]["content"], choice["finish_reason"] == "length"


def read_choice(reply: str, choices: list[str], is_cut_off: bool, question: str = "") -> str:
    """Return the choice that the last line consists of, in any case, and perhaps after a label such as `Verdict:`.

    A choice within a sentence does not count, since the sentence may deny it. Nor does a quotation, or a line that
    contradicts an earlier verdict. A reply that the length limit has cut off counts only if it is nothing but a
    choice, which no other choice begins with.
    """
    by_word = {_bare(choice.casefold()): choice for choice in choices}
    answer = split_leading_reasoning(reply)[1].strip().casefold()
    listed = f"one of {', '.join(choices):.200}"
    if is_cut_off:
        word = _bare(answer)
        if word in by_word and sum(other.startswith(word) for other in by_word) == 1:
            return by_word[word]
        raise UnreadableReply(f"the judge's reply was cut off before it gave {listed}: {reply[-300:]!r}")
    lines = [line.strip() for line in answer.splitlines() if line.strip()]
    statements = list(_statements(lines, by_word, question.casefold()))
    if not statements or statements[-1].line != len(lines) - 1:
        raise UnreadableReply(
            f"the judge's reply does not end with a line of its own that is {listed}: {reply[-300:]!r}"
        )
    last = statements[-1]
    # A verdict may follow the marks of a rubric, and differ from them.
    rivals = [each for each in statements if each.is_called_verdict or not last.is_called_verdict]
    if any(each.choice != last.choice for each in rivals):
        raise UnreadableReply(f"the judge's reply gives more than {listed}: {reply[-300:]!r}")
    return last.choice


def _statements(lines: list[str], by_word: Mapping[str, str], question: str) -> Iterator[_Statement]:
    asked = "\n".join(line.strip() for line in question.splitlines() if line.strip())
    is_fenced = False
    for number, line in enumerate(lines):
        is_fenced ^= line.startswith(("```", "~~~", '"""')) and line.count(line[:3]) == 1
        label, _, word = ("", "", line) if _bare(line) in by_word else line.rpartition(":")
        if is_fenced or line.startswith(">") or _bare(word) not in by_word:
            continue
        before = lines[number - 1] if number else ""
        is_introduced = before.rstrip(_MARKS).endswith(":")
        introduction = _label(before.rstrip(_MARKS).removesuffix(":")) if is_introduced else ""
        if is_introduced and not _VERDICT_LABEL.fullmatch(introduction):
            continue
        if before and not is_introduced and f"{before}\n{line}" in asked:  # it copies what it was shown
            continue
        label = _label(label) or introduction
        is_verdict = bool(_VERDICT_LABEL.fullmatch(label))
        # A question may show its form with each choice. With only this one, the line is among its facts.
        is_a_fact = [each for each in by_word if f"\n{label}: {each}\n" in f"\n{asked}\n"] == [_bare(word)]
        is_asked_for = f"{label}:" in asked and not is_a_fact and not _LABEL_OF_OTHERS_WORDS.search(label)
        if not label or is_verdict or is_asked_for:
            yield _Statement(number, by_word[_bare(word)], is_verdict or (number == 0 and not label))


def _label(text: str) -> str:
    """Return the words before a colon, from the start of their clause."""
    return re.split(r"[.?,] ", text)[-1].strip(_MARKS + "#-")


def _bare(text: str) -> str:
    return text.lstrip(_MARKS).rstrip(_MARKS + ".!")
