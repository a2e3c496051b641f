"""The model as an agent calls it: conversations become prompts, and sampled turns become replies.

Sampled ids are never tokenised again where a conversation goes on.
There are three cases, tried in this order for each earlier turn, the deepest first:

- **Extend.** The template's text begins with that turn's prompt and the very text that was sampled.
- **Respell.** The conversation holds that turn's message, which the template spells otherwise, such as with other
  spaces in a call's JSON. The sampled ids stay, and the template gives only the joint after them.
- **Branch.** Neither holds for any turn, so the history has been rewritten. The template's text is tokenised whole.
"""

import asyncio
import copy
import json
import math
from collections.abc import Callable, Coroutine, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from megaflow.agents.recorder import ModelCall, Recorder
from megaflow.agents.replies import ReplyReader
from megaflow.agents.requests import ChatRequest, template_gets_blocks, unchanged_messages
from megaflow.agents.task import ChatReply, ToolCall, UnreadableCall
from megaflow.config.secrets import HIDDEN, known_secrets, without_secrets
from megaflow.data.read.messages import read_messages
from megaflow.errors import UserError
from megaflow.models.chat.conversation import Conversation, Message
from megaflow.models.chat.growing import GrowingPrompt
from megaflow.models.chat.renderer import Renderer

_NO_NAME = "unknown"
_KEPT_CONVERSATIONS = 8  # any of the latest calls may yet be taken back
_ENDING = 256  # characters, by which a prompt is looked up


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


class _PastTurns:
    """An episode's turns, kept so that a conversation meets only those that it may go on from."""

    def __init__(self) -> None:
        self.by_number: dict[int, _PastTurn] = {}
        self._prompt_lengths: dict[int, set[int]] = {}  # by the length of the history
        self._numbers: dict[Hashable, list[int]] = {}  # by the history, and by where and how the prompt ends

    def add(self, turn: _PastTurn, text: str | None) -> None:
        number = turn.call.number
        self.by_number[number] = turn
        lengths = self._prompt_lengths.setdefault(turn.history.length, set())
        self._numbers.setdefault(turn.history, []).append(number)
        if text is not None:
            lengths.add(len(text))
            self._numbers.setdefault((turn.history.length, len(text), hash(text[-_ENDING:])), []).append(number)

    def candidates(self, text: str, answered: _Digest) -> Iterator[_PastTurn]:
        """Yield the turns whose prompt may begin a text, and those that had this history. The deepest come first."""
        for depth in sorted(self._prompt_lengths, reverse=True):
            numbers = set(self._numbers.get(answered, ())) if depth == answered.length else set()
            for length in self._prompt_lengths[depth]:
                if length < len(text):
                    ending = text[max(length - _ENDING, 0) : length]
                    numbers.update(self._numbers.get((depth, length, hash(ending)), ()))
            turns = [self.by_number[number] for number in numbers if number in self.by_number]
            yield from sorted(turns, key=lambda turn: (len(turn.written), turn.call.number), reverse=True)


class _Read(NamedTuple):
    """A request's messages in each of their forms, so that the next request need only add its own."""

    asked: list[Message]
    rendered: list[Message]
    gists: list[str]
    secrets: dict[str, str]  # that were known


class Chat:
    """One episode's conversations. It runs on the episode's event loop."""

    def __init__(
        self, episode: Recorder, renderer: Renderer, reader: ReplyReader, options: Mapping[str, Any], keeps: bool
    ) -> None:
        """Take the row's `options` for the template. If it `keeps`, turns go on though the template rewrites them."""
        self.episode = episode
        self._renderer = renderer
        self._reader = reader
        self._options = options
        self._keeps_history = keeps
        self._turns = _PastTurns()
        self._growing = GrowingPrompt(renderer, episode.remarks.notes)
        self._read = _Read([], [], [], {})
        self._conversations: dict[int, list[Message]] = {}  # by the call's number, with its reply

    @property
    def messages(self) -> list[Message]:
        """Return the conversation of the latest call, with its reply."""
        return self._conversations[max(self._conversations)] if self._conversations else []

    async def prepare_for(self, request: ChatRequest) -> None:
        """Do the slow work that a worker does once, off the event loop. After that, `ask` refuses without waiting."""
        await self._reader.prepare_for(request.tools)
        if request.has_blocks and not template_gets_blocks.cache_info().currsize:
            await asyncio.to_thread(template_gets_blocks, self._renderer.template_source)

    async def ask(self, request: ChatRequest) -> ChatReply:
        """Sample the next turn. The request's messages are kept, so the caller must not change them afterwards."""
        conversation, gists = await self._conversation_of(request)
        settings = json.dumps([conversation.tools, conversation.options], default=str)
        history = (settings, *gists)
        text, ids = self._prompt(conversation, history)
        call = await self.episode.sample(ids, request.max_tokens, request.stop)
        reply = self._reader.read(call, self.episode.seed, request.stop, request.tools, request.takes_one_call)

        (message,) = read_messages("messages", [reply.message])
        with_stop = {**message, "content": message["content"] + (reply.stop or "")}
        written = self._renderer.encoder.decode(call.response.tokens.tolist())
        prompt = None if text is None else _Digest.of(text)
        spellings = {_gist(message), _gist(with_stop)}
        end = self._reader.end_of(call)
        self._turns.add(_PastTurn(call, _Digest.of(history), prompt, written, reply.reasoning, end, spellings), text)
        self._conversations[call.number] = [*conversation.messages, message]
        if len(self._conversations) > _KEPT_CONVERSATIONS:
            del self._conversations[min(self._conversations)]
        self.episode.remarks.counts.update(reply.counts)
        return reply

    def take_back(self, reply: ChatReply) -> None:
        """Forget a reply that has not reached the agent, so that it is not trained."""
        turn = self._turns.by_number.get(reply.number)
        if turn and self.episode.take_back(turn.call):
            del self._turns.by_number[reply.number]
            self._conversations.pop(reply.number, None)
            self.episode.remarks.counts.subtract(reply.counts)

    def answering(self, calls: Sequence[ToolCall | UnreadableCall], texts: Sequence[str]) -> list[dict[str, Any]]:
        """Return the messages that answer a turn's calls, given a text for each, be it readable or not."""
        # Many templates refuse a tool's message that follows no call.
        if not any(isinstance(call, ToolCall) for call in calls):
            if not self._renderer.dialect.takes_two_user_turns:
                texts = ["\n".join(texts)]
            return [{"role": "user", "content": self._renderer.unarmed(text)} for text in texts]
        messages = []
        for call, text in zip(calls, texts, strict=True):
            name = call.name if isinstance(call, ToolCall) else _NO_NAME
            messages.append({"role": "tool", "content": text, "name": name, "tool_call_id": call.id})
        return messages

    def as_rendered(self, request: ChatRequest) -> Conversation:
        """Return what the template gets. Every agent's messages come through here, with all that its tools said."""
        request = request.for_template(self._renderer)
        messages, tools = without_secrets((request.messages, request.tools))
        if (messages, tools) == (request.messages, request.tools):
            messages, tools = request.messages, request.tools
        else:
            self.note_secret()
        return Conversation(messages, tools, {**self._options, **request.template_variables}, set())

    async def _conversation_of(self, request: ChatRequest) -> tuple[Conversation, list[str]]:
        """Return what `as_rendered` does, and each message's gist. Only what the last request lacked is worked on."""
        read = self._read
        secrets = known_secrets()
        kept = 0
        if secrets == read.secrets:
            kept = unchanged_messages(read.asked, request.messages)
        rest = request._replace(messages=request.messages[kept:])
        await self.prepare_for(rest)
        new = self.as_rendered(rest)
        messages = [*read.rendered[:kept], *new.messages]
        gists = [*read.gists[:kept], *map(_gist, new.messages)]
        self._read = _Read(request.messages, messages, gists, secrets)
        return new.holding(messages), gists

    def note_secret(self) -> None:
        self.episode.remarks.notes.add(f"a message held the value of a secret, and the model gets {HIDDEN} for it")

    def _prompt(self, conversation: Conversation, history: tuple[str, ...]) -> tuple[str | None, np.ndarray]:
        """Return the template's text for a conversation, and the ids that the model is to get."""
        messages = conversation.messages
        last_answer = next((at for at in range(len(messages), 0, -1) if messages[at - 1]["role"] == "assistant"), 0)
        answered = _Digest.of(history[:last_answer])

        def holds(turn: _PastTurn) -> bool:
            return turn.history == answered and history[last_answer] in turn.spellings

        try:
            text = self._growing.text(conversation, settings=history[0])
        except UserError:  # a model can write what its template cannot, such as text beside a call
            for turn in filter(holds, self._turns.candidates("", answered)):
                if (ids := self._respelled(turn, conversation, None)) is not None:
                    return None, ids
            raise
        for turn in self._turns.candidates(text, answered):
            if turn.prompt and text.startswith(turn.written, turn.prompt.length) and turn.prompt.begins(text):
                return text, self._after(turn, text[turn.prompt.length + len(turn.written) :])
            if holds(turn) and (ids := self._respelled(turn, conversation, text)) is not None:
                return text, ids
        return text, np.array(self._renderer.encoder.encode([text])[0], np.int32)

    def _respelled(self, turn: _PastTurn, conversation: Conversation, text: str | None) -> np.ndarray | None:
        """Return a turn's ids with the joint after them, or None if the template changes more than its spelling."""
        joint = self._growing.joint(conversation)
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


class AgentModel:
    """The `model` that an agent gets for one episode.

    It may be called from any thread's event loop. The episode itself is kept on the loop that made this.
    """

    name = "megaflow"  # the endpoint answers to any name

    def __init__(self, episode: Recorder, chat: Chat, base_url: str, api_key: str) -> None:
        self.base_url = base_url
        self.api_key = api_key
        self.episode = episode
        self.conversation = chat
        self._loop = asyncio.get_running_loop()
        self._latest: tuple[list[Any], list[Message]] = [], []  # a call's messages: copied, and as they were read

    async def chat(
        self,
        messages: Sequence[Any],
        tools: Sequence[Any] | None = None,
        stop: str | Sequence[str] | None = None,
        max_tokens: int | None = None,
    ) -> ChatReply:
        """Sample the assistant's next turn. Raises `EpisodeLimit` if the episode has no room for one."""
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        plain = [message.model_dump() if hasattr(message, "model_dump") else message for message in messages]
        copies, read = self._latest
        kept = unchanged_messages(copies, plain)
        copies = copies[:kept] + copy.deepcopy(plain[kept:])
        request = ChatRequest.of(copies, list(tools or ()), stop, max_tokens, known=read[:kept])
        self._latest = copies, request.messages
        return await self.on_episodes_loop(self.conversation.ask(request), self.conversation.take_back)

    def reward_turn(self, reward: float, reply: ChatReply | None = None) -> None:
        """Add a reward to a turn, by default the latest. It is part of the episode's score."""
        if not math.isfinite(reward):
            raise ValueError(f"a turn's reward should be a finite number, not {reward!r}")
        for call in reversed(self.episode.calls):
            if reply is None or call.number == reply.number:
                call.reward = (call.reward or 0) + float(reward)
                return
        raise ValueError("there is no turn to reward yet")

    async def on_episodes_loop[Result](
        self, work: Coroutine[Any, Any, Result], take_back: Callable[[Result], object]
    ) -> Result:
        """Await a call of the model. If the agent gives up while the reply is on its way here, that is taken back."""
        results: list[Result] = []

        async def keep_result() -> Result:
            results.append(await work)
            return results[0]

        def give_up() -> None:
            if results:
                take_back(results[0])

        try:
            return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(keep_result(), self._loop))
        except asyncio.CancelledError:
            self._loop.call_soon_threadsafe(give_up)
            raise
