"""Read a sampled turn as a message: its reasoning, its text and its calls."""

import asyncio
import re
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from megaflow.agents.calls.formats import ANALYSIS_TAG, HARMONY_TAG, CallFormat, find_call_format, split_turn
from megaflow.agents.calls.syntax import ParsedTurn
from megaflow.agents.recorder import ModelCall
from megaflow.agents.task import ChatReply, ToolCall, UnreadableCall
from megaflow.models.chat.conversation import REASONING, REASONING_TAG
from megaflow.models.chat.encoder import any_of
from megaflow.models.chat.renderer import Renderer
from megaflow.rewards.answers.markers import is_reasoning_tag, opened_reasoning, split_reasoning
from megaflow.sampling.messages import seed_of

_PROMPTS_LAST_TOKENS = 32
_CALL_IDS = 16**9  # Mistral's templates take ids of nine characters only


class ReplyReader:
    """Reads the sampled turns of one model. All of a worker's episodes share it."""

    def __init__(self, renderer: Renderer, stop_tokens: Sequence[int], format_name: str | None) -> None:
        self._renderer = renderer
        self._decode = renderer.encoder.decode
        self._stop_tokens = set(stop_tokens)
        self._format_name = format_name
        self._format: CallFormat | None = None
        self._finding_format = threading.Lock()
        self._is_harmony = HARMONY_TAG in renderer.template_source
        self._special: re.Pattern[str] = any_of(
            token for token in renderer.encoder.special_tokens if not is_reasoning_tag(token)
        )

    @property
    def call_format(self) -> CallFormat:
        with self._finding_format:
            if self._format is None:
                self._format = find_call_format(self._renderer, self._format_name)
            return self._format

    async def prepare_for(self, tools: Sequence[Mapping[str, Any]]) -> None:
        """Find the parser when a call first has tools. That can take seconds, which other agents are spared."""
        if tools and self._format is None:
            await asyncio.to_thread(lambda: self.call_format)

    def end_of(self, call: ModelCall) -> str:
        """Return the stop token with which a reply ends, or no text."""
        last = int(call.response.tokens[-1])
        return self._decode([last]) if last in self._stop_tokens else ""

    def has_reasoning(self, text: str) -> bool:
        return ANALYSIS_TAG in text if self._is_harmony else bool(REASONING_TAG.search(text))

    def own_words(self, call: ModelCall) -> str:
        """Return all that a reply says outside its reasoning. No tag is left that could hide another turn."""
        _, answer = self._split(call.prompt, self._decode(call.response.tokens.tolist()))
        return self._special.sub("", split_reasoning(answer)[1])

    def read(
        self,
        call: ModelCall,
        seed: int,
        stops: Sequence[str],
        tools: Sequence[Mapping[str, Any]],
        takes_one_call: bool = False,
    ) -> ChatReply:
        """Read a reply. The ids of its calls follow from the episode's `seed`, since some templates show them."""
        written = self._decode(call.response.tokens.tolist())
        stop = min((text for text in stops if text in written), key=written.index, default=None)
        before_stop = written[: written.index(stop)] if stop else written.removesuffix(self.end_of(call))
        reasoning, answer = self._split(call.prompt, before_stop)
        parsed = ParsedTurn(answer, [])
        if tools and not call.response.is_truncated:  # a parser may take a call that was cut off for a whole one
            with_stop = self.call_format.parse(self._split(call.prompt, before_stop + (stop or ""))[1], tools)
            if with_stop.calls:  # the stop string may be the tag that ends a call
                parsed = with_stop._replace(text=with_stop.text.removesuffix((stop or "").strip()))
        if takes_one_call:
            parsed = _with_first_call_only(parsed)
        text = self._special.sub("", parsed.text)
        calls: list[ToolCall | UnreadableCall] = []
        for index, found in enumerate(parsed.calls):
            identity = f"{seed_of(seed, call.number, index) % _CALL_IDS:09x}"
            if found.fault:
                calls.append(UnreadableCall(identity, found.text, found.fault))
            else:
                calls.append(ToolCall(identity, found.name, found.arguments))
        readable = [each for each in calls if isinstance(each, ToolCall)]
        return ChatReply(
            number=call.number,
            text=text,
            reasoning=reasoning,
            calls=calls,
            message=self._message(before_stop, reasoning, text, readable),
            finish_reason="length" if call.response.is_truncated else "tool_calls" if readable else "stop",
            stop=stop,
            prompt_tokens=len(call.prompt),
            completion_tokens=len(call.response.tokens),
            written=(text if self._is_harmony else self._as_written(call.prompt, before_stop)) + (stop or ""),
        )

    def reasoning_and_answer(self, prompt: np.ndarray, tokens: list[int]) -> tuple[str, str]:
        """Read a reply that can hold no calls."""
        reasoning, answer = self._split(prompt, self._decode(tokens))
        return self._special.sub("", reasoning), self._special.sub("", answer)

    def _as_written(self, prompt: np.ndarray, written: str) -> str:
        """Return a turn without control tokens. If the prompt has opened its reasoning, that tag comes first."""
        return opened_reasoning(self._decode(prompt[-_PROMPTS_LAST_TOKENS:].tolist())) + self._special.sub("", written)

    def _split(self, prompt: np.ndarray, written: str) -> tuple[str, str]:
        return split_turn(self._renderer, self._decode(prompt[-_PROMPTS_LAST_TOKENS:].tolist()), written)

    def _message(self, written: str, reasoning: str, text: str, calls: list[ToolCall]) -> dict[str, Any]:
        message: dict[str, Any] = {"role": "assistant", "content": text}
        if reasoning and self._renderer.dialect.reasoning_field:
            message[REASONING] = reasoning
        elif reasoning:  # the template has no field for it, and would drop it
            closings = [tag.end() for tag in REASONING_TAG.finditer(written) if tag[0][1] == "/"]
            thought = written[: closings[0]] if closings else written
            message["content"] = self._special.sub("", thought + text if calls else written)
        if calls:
            message["tool_calls"] = [call.in_openai_form() for call in calls]
        return message


def _with_first_call_only(parsed: ParsedTurn) -> ParsedTurn:
    """Leave further calls in the text, as those that cannot be read are, so that the agent gets all that is trained."""
    further = [place for place, call in enumerate(parsed.calls) if call.fault is None][1:]
    calls = list(parsed.calls)
    for place in further:
        calls[place] = calls[place]._replace(fault="a turn may make only one call")
    return ParsedTurn("\n".join(filter(None, [parsed.text, *(calls[place].text for place in further)])), calls)
