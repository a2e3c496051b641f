"""What a reward function gets of the run's judge. It runs in the reward's workers."""

from collections.abc import Mapping, Sequence
from typing import Any

from megaflow.rewards.markers import outside_reasoning

type Question = str | Sequence[Mapping[str, Any]]

_MARKS = " \t*_`\"'()[]"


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
        return choices[read_choice(text, list(choices), is_cut_off)]

    async def _reply(self, question: Question, options: dict[str, Any]) -> tuple[str, bool]:
        import aiohttp

        messages = [{"role": "user", "content": question}] if isinstance(question, str) else list(question)
        body = {"messages": messages, "temperature": 0} | options
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout()) as session,  # the reward has a limit of its own
            session.post(f"http://{self.address}/v1/chat/completions", json=body) as response,
        ):
            reply = await response.json()
        if "error" in reply:
            raise RuntimeError(f"the judge refused a request: {reply['error']['message']}")
        (choice,) = reply["choices"]
        return choice["message"]["content"], choice["finish_reason"] == "length"


def read_choice(reply: str, choices: list[str], is_cut_off: bool) -> str:
    """Return the choice that the last line consists of, in any case, and perhaps after a label such as `Verdict:`.

    A choice within a sentence does not count, since the sentence may deny it. A reply that the length limit has cut
    off counts only if it is nothing but a choice, which no other choice begins with.
    """
    by_word = {_bare(choice.casefold()): choice for choice in choices}
    answer = outside_reasoning(reply).strip().casefold()
    if is_cut_off:
        word = _bare(answer)
        if word in by_word and sum(other.startswith(word) for other in by_word) == 1:
            return by_word[word]
    else:
        line = answer.rpartition("\n")[2]
        for word in _bare(line), _bare(line.rpartition(":")[2]):
            if word in by_word:
                return by_word[word]
    state = "was cut off before it gave" if is_cut_off else "does not end with a line that is"
    raise UnreadableReply(f"the judge's reply {state} one of {', '.join(choices):.200}: {reply[-300:]!r}")


def _bare(text: str) -> str:
    return text.lstrip(_MARKS).rstrip(_MARKS + ".!")
