"""Turn an episode's conversations into prompts. Sampled ids are never tokenised again where a conversation goes on.

There are three cases, tried in this order for each earlier turn, the deepest first:

- **Extend.** The template's text begins with that turn's prompt and the very text that was sampled.
- **Respell.** The conversation holds that turn's message, which the template spells otherwise, such as with other
  spaces in a call's JSON. The sampled ids stay, and the template gives only the joint after them.
- **Branch.** Neither holds for any turn, so the history has been rewritten. The template's text is tokenised whole.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from megaflow.agents.episode import Episode, ModelCall
from megaflow.agents.replies import ReplyReader
from megaflow.agents.task import ChatReply
from megaflow.data.messages import read_messages, read_tools
from megaflow.errors import UserError
from megaflow.models.chat.conversation import Conversation, Message
from megaflow.models.chat.renderer import Renderer

_MOST_STOP_STRINGS = 32
_LONGEST_STOP_STRING = 1000


class ChatRequest(NamedTuple):
    """A call of the model, checked, and in the renderer's form."""

    messages: list[Message]
    tools: list[dict[str, Any]]
    stop: list[str]
    max_tokens: int | None
    may_call_tools: bool = True
    template_variables: Mapping[str, Any] = {}

    @classmethod
    def of(cls, messages: Any, tools: Any = None, stop: Any = None, max_tokens: Any = None) -> "ChatRequest":
        stops, max_tokens = checked_limits(stop, max_tokens)
        return cls(read_messages("messages", messages), read_tools(tools), stops, max_tokens)


def checked_limits(stop: Any, max_tokens: Any) -> tuple[list[str], int | None]:
    """Return a request's stop strings and its limit on tokens."""
    stops = [stop] if isinstance(stop, str) else stop or []
    if not isinstance(stops, list | tuple) or not all(isinstance(text, str) and text for text in stops):
        raise UserError(f"stop should be a text or a list of texts, none of them empty, not {stop!r:.60}")
    if len(stops) > _MOST_STOP_STRINGS or any(len(text) > _LONGEST_STOP_STRING for text in stops):
        raise UserError(f"stop takes up to {_MOST_STOP_STRINGS} texts of up to {_LONGEST_STOP_STRING} characters")
    if max_tokens is not None and (type(max_tokens) is not int or max_tokens < 1):
        raise UserError(f"max_tokens should be a whole number, at least 1, not {max_tokens!r:.40}")
    return list(stops), max_tokens


class _Digest(NamedTuple):
    """Stands for a text or a tuple, so that an episode does not keep each turn's whole history."""

    length: int
    checksum: int

    @classmethod
    def of(cls, whole: Sequence[Any]) -> "_Digest":
        return cls(len(whole), hash(whole))

    def begins(self, whole: Sequence[Any]) -> bool:
        return hash(whole[: self.length]) == self.checksum


class _PastTurn(NamedTuple):
    call: ModelCall
    history: _Digest  # of the tools, the template's variables and the messages before it
    prompt: _Digest | None  # of the template's text for those, unless it refused them
    written: str  # the sampled tokens, decoded
    reasoning: str
    end: str  # the stop token among them, if any
    spellings: set[str]  # of its message, as an agent may hand it back


class Chat:
    def __init__(
        self, episode: Episode, renderer: Renderer, reader: ReplyReader, options: Mapping[str, Any], keeps: bool
    ) -> None:
        """Take the row's `options` for the template. If it `keeps`, turns go on though the template rewrites them."""
        self.messages: list[Message] = []  # of the latest call, with its reply
        self._episode = episode
        self._renderer = renderer
        self._reader = reader
        self._options = options
        self._keeps_history = keeps
        self._turns: list[_PastTurn] = []

    async def ask(self, request: ChatRequest) -> ChatReply:
        options = {**self._options, **request.template_variables}
        conversation = Conversation(request.messages, request.tools, options, set())
        history = (json.dumps([request.tools, options], default=str), *map(_gist, request.messages))
        text, ids = self._prompt(conversation, history)
        tools = request.tools if request.may_call_tools else []
        await self._reader.prepare_for(tools)
        call = await self._episode.sample(ids, request.max_tokens, request.stop)
        reply = self._reader.read(call, self._episode.seed, request.stop, tools)

        (message,) = read_messages("messages", [reply.message])
        with_stop = {**message, "content": message["content"] + (reply.stop or "")}
        written = self._renderer.encoder.decode(call.response.tokens.tolist())
        prompt = None if text is None else _Digest.of(text)
        spellings = {_gist(message), _gist(with_stop)}
        end = self._reader.end_of(call)
        self._turns.append(_PastTurn(call, _Digest.of(history), prompt, written, reply.reasoning, end, spellings))
        if call is self._episode.calls[-1]:
            self.messages = [*request.messages, message]
        return reply

    def _prompt(self, conversation: Conversation, history: tuple[str, ...]) -> tuple[str | None, np.ndarray]:
        """Return the template's text for a conversation, and the ids that the model is to get."""
        turns = sorted(self._turns, key=lambda turn: (turn.history.length, len(turn.written)))[::-1]
        answered = [index for index, message in enumerate(conversation.messages, 1) if message["role"] == "assistant"]
        last_answer = max(answered, default=0)

        def holds(turn: _PastTurn) -> bool:
            is_last = turn.history.length == last_answer
            return is_last and history[last_answer] in turn.spellings and turn.history.begins(history)

        try:
            text = self._renderer.prompt(conversation).prompt
        except UserError:  # a model can write what its template cannot, such as text beside a call
            for turn in filter(holds, turns):
                if (ids := self._respelled(turn, conversation, None)) is not None:
                    return None, ids
            raise
        for turn in turns:
            if turn.prompt and text.startswith(turn.written, turn.prompt.length) and turn.prompt.begins(text):
                return text, self._after(turn, text[turn.prompt.length + len(turn.written) :])
            if holds(turn) and (ids := self._respelled(turn, conversation, text)) is not None:
                return text, ids
        return text, np.array(self._renderer.encoder.encode([text])[0], np.int32)

    def _respelled(self, turn: _PastTurn, conversation: Conversation, text: str | None) -> np.ndarray | None:
        """Return a turn's ids with the joint after them, or None if the template changes more than its spelling."""
        joint = self._renderer.joint(conversation)
        if joint is None or turn.end not in ("", joint.end):
            return None
        if text is not None and turn.prompt and not self._keeps_history:
            rendered = text[turn.prompt.length :].removesuffix(joint.following)
            has_lost_tags = self._reader.has_reasoning(turn.written) and not self._reader.has_reasoning(rendered)
            if has_lost_tags or turn.reasoning not in rendered or not turn.prompt.begins(text):
                return None
        return self._after(turn, joint.following if turn.end else joint.end + joint.following)

    def _after(self, turn: _PastTurn, text: str) -> np.ndarray:
        following = self._renderer.encoder.following(turn.end, text)
        return np.concatenate([turn.call.path, np.array(following, np.int32)])


def _gist(message: Message) -> str:
    """Return what makes a message the same as another. Clients add fields, and drop the reasoning and white space."""
    calls = [call["function"] for call in message.get("tool_calls", ())]
    content = message["content"].strip() if message["role"] == "assistant" else message["content"]
    return json.dumps([message["role"], content, calls], default=str)
