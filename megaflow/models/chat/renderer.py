"""The one renderer of conversations. It does not trust the template: it proves each text, or refuses the conversation.

- A trained turn follows exactly the prompt from which the model would generate it.
- Every message, tool and call is in the text. Only earlier turns may lose their reasoning, and that is noted.
- Only what the assistant writes is trained, up to and including a token at which sampling stops.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

from megaflow.errors import UserError
from megaflow.models.chat.conversation import (
    REASONING,
    REASONING_TAG,
    ChatExchange,
    Conversation,
    Dialogue,
    Message,
    Passage,
    common_length,
    is_trained,
)
from megaflow.models.chat.encoder import SEAM, Encoder, any_of, check_text
from megaflow.models.chat.proof import PieceKind, TextPiece, first_lost, marked, message_pieces, pieces_of, shape_of
from megaflow.models.chat.template import OTHER_TEMPLATE, ROLES, ChatTemplate, Dialect, TemplateRefusal, is_tools_role
from megaflow.models.chat.turns import Endings, Joint, joint_after_last_turn, written_turn

MOST_SEPARATE_TURNS = 256  # each takes its own copy of all that came before it
_MOST_TURNS_WITHOUT_WINDOWS = 16
_KNOWN_FIELDS = {"role", "content", "tool_calls", "tool_call_id", "weight", REASONING}

CONTROL_TOKEN_NOTE = "the text of a control token is in a message, and the model gets it as that token"
SHORTENED_NOTE = "the chat template shortens a turn that is only read, such as by leaving out its reasoning"
UNANSWERED_NOTE = "messages after the last trained turn are left out"
OPENING_TURN_NOTE = "the first message is the assistant's, and is not trained since nothing prompts it"


class Turn(NamedTuple):
    prompt: str
    trained: str
    end: str
    tail: str  # what the template writes after the turn's end


class Renderer:
    def __init__(self, tokenizer: Any, arguments: Mapping[str, Any], stop_tokens: Iterable[int] = ()) -> None:
        """Take the template's `arguments`, and the tokens that the model's files say end a response."""
        self.encoder = Encoder(tokenizer)
        self.template_arguments = {name: value for name, value in arguments.items() if name != "chat_template"}
        self._template = ChatTemplate(tokenizer, arguments)
        self.dialect = Dialect(self._template)
        self._declared_stops = (tokenizer.eos_token_id, *stop_tokens)
        in_template = (token for token in self.encoder.added_tokens if token in self._template.source)
        self._control = any_of(token for token in {*self.encoder.special_tokens, *in_template} if len(token) > 1)
        self._switch = any_of(self._template.switches)
        self._proven_shapes: set[tuple[str, int]] = set()

    @property
    def has_template(self) -> bool:
        return bool(self._template.source)

    @property
    def template_source(self) -> str:
        return self._template.source

    @cached_property
    def endings(self) -> Endings:
        return Endings(self._template, self.dialect, self.encoder, self._declared_stops)

    def plain_prompt(self, prompt: str) -> Passage:
        check_text(prompt)
        return Passage(prompt, "", is_templated=False)

    def plain(self, prompt: str, response: str) -> Passage:
        """Render the prompt and the response as they are, and then the end token."""
        check_text(prompt + response)
        end = self.encoder.tokenizer.eos_token or ""
        return Passage(prompt, response.removesuffix(end) + end, is_templated=False)

    def prompt(self, conversation: Conversation) -> Passage:
        """Render the text from which the model generates the next turn."""
        conversation = self._prepared(conversation)
        if self._template.prompt_options:
            conversation = conversation._replace(options={**conversation.options, **self._template.prompt_options})
        return Passage(self._context(conversation, opens_turn=True), "", is_templated=True)

    def joint(self, conversation: Conversation) -> Joint | None:
        """Render what lies between the assistant's last turn and the start of its next, if a stop token parts them."""
        conversation = self._prepared(conversation)

        def write(messages: Sequence[Message]) -> str:
            return self._write(conversation.holding(messages), opens_turn=True)

        return joint_after_last_turn(write, self.endings.stops, conversation.messages)

    def unarmed(self, text: str) -> str:
        """Return text in which no control token becomes that token."""
        return self._control.sub(lambda token: token[0][0] + SEAM + token[0][1:], text)

    def turns(self, conversation: Conversation, first: int = 0) -> list[Dialogue]:
        """Render the assistant's turns from the message `first` on, for training.

        They make one sequence, unless the template rewrites what came before, as Qwen3's does by dropping reasoning.
        Then a turn starts a new sequence, with the context that the model would have when it writes that turn.
        """
        conversation = self._prepared(conversation)
        messages = conversation.messages
        trained = [index for index in range(max(first, 1), len(messages)) if is_trained(messages[index])]
        if not trained:
            raise UserError("there is no assistant turn to train, after the first message and with a weight above 0")
        if trained[-1] < len(messages) - 1:
            conversation.notes.add(UNANSWERED_NOTE)
        if not first and is_trained(messages[0]):
            conversation.notes.add(OPENING_TURN_NOTE)
        for index in trained:
            conversation.notes.update(self._doubts(messages[index - 1], messages[index]))
        if len(trained) > _MOST_TURNS_WITHOUT_WINDOWS and (whole := self._by_windows(conversation, trained)):
            return [whole]
        if len(trained) > MOST_SEPARATE_TURNS:
            raise UserError(
                f"the chat template rewrites earlier turns, so each of these {len(trained):,} needs a sequence of its "
                f"own, which is over the limit of {MOST_SEPARATE_TURNS}; split the conversation"
            )
        return _joined([self._turn(conversation.holding(messages[: index + 1])) for index in trained])

    def transcript(self, conversation: Conversation, first: int) -> Passage:
        """Render a finished conversation for a classifier. The response is all from the message `first` on."""
        conversation = self._prepared(conversation)
        prompt = self._write(conversation.holding(conversation.messages[:first]), opens_turn=True)
        try:
            whole = self._context(conversation, opens_turn=False)
        except UserError:  # some templates keep the system's text only while the user has the last word
            turn = self._turn(conversation)
            whole = turn.prompt + turn.trained + turn.tail
        start = common_length(prompt, whole)
        return Passage(whole[:start], whole[start:], is_templated=True)

    def _doubts(self, previous: Message, turn: Message) -> Iterator[str]:
        """Yield what is odd about a turn that is trained as it was written."""
        if previous["role"] == "assistant":
            yield "a trained turn follows another of the assistant's, and is a turn of its own"
        if not turn["content"].strip() and "tool_calls" not in turn:
            yield "a trained turn has no answer"
        opening = REASONING_TAG.match(turn["content"].lstrip())
        if opening and len(REASONING_TAG.findall(turn["content"])) == 1 and opening[0][1] != "/":
            yield "a trained turn opens its reasoning and never closes it"
        elif opening and self.dialect.reasoning_field and not self.dialect.closing_tag:
            yield f"reasoning between tags is trained as the answer, since the chat template takes it from {REASONING}"

    def _prepared(self, conversation: Conversation) -> Conversation:
        """Return a conversation in the template's roles and form of tools, and note what the template will ignore."""
        notes = conversation.notes
        for name in conversation.options:
            if name not in self._template.source:
                notes.add(f"the chat template does not read the row's {name!r:.40}")
        messages = [self._prepared_message(message, notes) for message in conversation.messages]
        tools = [self.dialect.spell_tool(tool) for tool in conversation.tools or self._template.default_tools]
        return Conversation(messages, tools, conversation.options, notes)

    def _prepared_message(self, message: Message, notes: set[str]) -> Message:
        written = message["role"]
        if written not in ROLES:
            message = {**message, "role": self.dialect.role(written)}
        is_from_tool = is_tools_role(written)
        for name in message.keys() - _KNOWN_FIELDS:
            if not (is_from_tool and name == "name") and not self.dialect.shows_field(name, message[name]):
                notes.add(f"nothing reads the message field {name!r:.40}")
        if controls := self._control.findall(message["content"]):
            if is_from_tool:  # a web page or a file must not be able to end a turn, or to speak for another role
                return {**message, "content": self.unarmed(message["content"])}
            if written != "assistant" or not all(map(REASONING_TAG.fullmatch, controls)):
                notes.add(CONTROL_TOKEN_NOTE)
        return message

    def _write(self, conversation: Conversation, opens_turn: bool) -> str:
        messages = [self.dialect.spell(message) for message in conversation.messages]
        options = {**conversation.options, "tools": conversation.tools} if conversation.tools else conversation.options
        text = self._template.apply(messages, opens_turn, options)
        check_text(text)
        return text

    def _context(self, conversation: Conversation, opens_turn: bool) -> str:
        """Render messages that the model only reads."""
        text = self._write(conversation, opens_turn)
        pieces = pieces_of(conversation)
        if self._template.switches:
            pieces = [self._without_switches(piece) for piece in pieces]
        if first_lost(pieces, text):
            _require((piece for piece in pieces if piece.kind != PieceKind.ANSWER and not self._is_aside(piece)), text)
            conversation.notes.add(SHORTENED_NOTE)

        def prove(twin: Conversation) -> None:
            _require(itertools.filterfalse(self._is_aside, pieces_of(twin)), self._write(twin, opens_turn))

        self._prove_shape("prompt" if opens_turn else "transcript", conversation, prove)
        return text

    def _without_switches(self, piece: TextPiece) -> TextPiece:
        """Return a piece without the words that the template takes as orders to itself."""
        parts = (part for text in piece.fragments for part in self._switch.split(text))
        return piece._replace(fragments=[part.strip() for part in parts])

    def _is_aside(self, piece: TextPiece) -> bool:
        """Say whether an earlier turn may lose this piece. Some templates take text beside calls for reasoning."""
        return piece.kind == PieceKind.REASONING or (
            piece.kind == PieceKind.BESIDE_CALLS and self.dialect.shows_text_beside_calls
        )

    def _turn(self, conversation: Conversation) -> Turn:
        """Render the last message as a trained turn."""
        prompt = self._context(conversation.holding(conversation.messages[:-1]), opens_turn=True)
        turn = self._turn_after(prompt, conversation)

        def prove(twin: Conversation) -> None:
            context = twin.holding(twin.messages[:-1])
            trained = self._turn_after(self._write(context, opens_turn=True), twin).trained
            for piece in pieces_of(context):
                if piece.kind != PieceKind.TOOL and piece.fragments[0] and piece.fragments[0] in trained:
                    raise UserError(f"the chat template writes {piece} inside a trained turn; {OTHER_TEMPLATE}")

        self._prove_shape("turn", conversation, prove)
        return turn

    def _turn_after(self, prompt: str, conversation: Conversation) -> Turn:
        def write(messages: Sequence[Message], opens_turn: bool) -> str:
            return self._write(conversation.holding(messages), opens_turn)

        index = len(conversation.messages) - 1
        message = conversation.messages[index]
        pieces = message_pieces(message, index)
        written = written_turn(write, self.dialect.closing_tag, conversation.messages, prompt)
        _require(pieces, written)
        turn = Turn(prompt, *self.endings.cut(written, message, index))
        _require(pieces, turn.trained)
        check_text(turn.trained)
        return turn

    def _prove_shape(self, purpose: str, conversation: Conversation, prove: Callable[[Conversation], None]) -> None:
        """Run a proof on the conversation's marked twin, once for each shape."""
        shape = (purpose, shape_of(conversation))
        if shape not in self._proven_shapes:
            with suppress(TemplateRefusal):  # a template that parses the text may not take marks
                prove(marked(conversation))
            self._proven_shapes.add(shape)

    def _by_windows(self, conversation: Conversation, trained: list[int]) -> Dialogue | None:
        """Render many turns as one sequence, in time that grows with its length, or return None if they are not one.

        Each turn is rendered after only the conversation's start and the turn before it. The sum of those pieces has to
        be the very text that the template gives for the whole.
        """
        messages = conversation.messages
        last = self._turn(conversation.holding(messages[: trained[-1] + 1]))
        start = messages[: next(index for index in range(1, len(messages)) if messages[index]["role"] == "assistant")]
        start_prompt = self._write(conversation.holding(start), opens_turn=True)
        turn = self._turn(conversation.holding(messages[: trained[0] + 1]))
        exchanges = [ChatExchange(turn.prompt, turn.trained, turn.end)]
        for previous, index in itertools.pairwise(trained):
            known = start_prompt + turn.trained
            try:
                turn = self._turn(conversation.holding([*start, *messages[previous : index + 1]]))
            except UserError:
                self._turn(conversation.holding(messages[: index + 1]))  # a real fault is raised with the right numbers
                return None
            if not turn.prompt.startswith(known):
                return None
            exchanges.append(ChatExchange(turn.prompt.removeprefix(known), turn.trained, turn.end))
        is_whole = "".join(exchange.given + exchange.trained for exchange in exchanges) == last.prompt + last.trained
        return Dialogue([*exchanges, ChatExchange(last.tail)]) if is_whole else None


def _joined(turns: list[Turn]) -> list[Dialogue]:
    """Put each turn in the sequence of the one before it, if its prompt goes on from there."""
    dialogues: list[Dialogue] = []
    so_far = ""
    for turn in turns:
        if dialogues and turn.prompt.startswith(so_far):
            dialogues[-1].exchanges.pop()  # the tail, which this prompt holds too
        else:
            dialogues.append(Dialogue([]))
            so_far = ""
        exchange = ChatExchange(turn.prompt.removeprefix(so_far), turn.trained, turn.end)
        dialogues[-1].exchanges.extend([exchange, ChatExchange(turn.tail)])
        so_far = turn.prompt + turn.trained
    return dialogues


def _require(pieces: Iterable[TextPiece], text: str) -> None:
    if lost := first_lost(pieces, text):
        raise UserError(f"the chat template leaves out or changes {lost}; {OTHER_TEMPLATE}")
