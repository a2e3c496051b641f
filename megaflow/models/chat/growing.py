"""Render a conversation that grows turn by turn, in time that does not grow with the turns before.

What a turn adds to the text is found on a *window*: the conversation's opening, its last two exchanges, and the latest
exchange of each other shape. A template is a program, so each conversation has to prove that this is enough. The sum of
the pieces has to be the template's text for the whole:

- at each turn, until the conversation is longer than any number that the template could compare a position with;
- whenever the window has a combination of shapes that is new;
- whenever the conversation has doubled.

After one difference, the conversation is always rendered whole. So is any turn that rewrites earlier text.
"""

import datetime
import json
import re
from collections.abc import Hashable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import jinja2
from jinja2 import nodes

from megaflow.errors import UserError
from megaflow.models.chat.conversation import Conversation, Message, common_length
from megaflow.models.chat.encoder import MOST_CHARACTERS
from megaflow.models.chat.proof import message_shape
from megaflow.models.chat.renderer import Renderer
from megaflow.models.chat.turns import Joint

FAR_REACHING_NOTE = (
    "the chat template's text for a turn depends on messages far before it, which the prompts of some turns may "
    "have missed before that was found"
)
_MOST_MESSAGES_WITHOUT_WINDOWS = 24
_MESSAGES_TO_PROVE = 8  # besides twice the largest number
_GENERATION_TAG = re.compile(r"{%-?\s*(?:end)?generation\s*-?%}")  # transformers' own, which writes nothing


class _Constants(NamedTuple):
    """What a template can tell positions and texts apart by."""

    largest_number: int
    searched: tuple[str, ...]  # it looks for these inside a text
    compared: frozenset[str]  # with a whole text


class GrowingPrompt:
    """Gives what `Renderer.prompt` and `Renderer.joint` do, for the successive conversations of one episode."""

    def __init__(self, renderer: Renderer, notes: set[str]) -> None:
        self._renderer = renderer
        self._notes = notes
        self._takes_windows = True
        self._forget()

    def _forget(self) -> None:
        self._messages: Sequence[Message] = []
        self._settings: Hashable = None
        self._text = ""
        self._window: Conversation | None = None  # of the latest conversation, if its text came from one
        self._starts: list[int] = []  # of the exchanges, each of which begins with the assistant's message
        self._shapes: list[Hashable] = []  # of the exchanges
        self._latest: dict[Hashable, int] = {}  # the last exchange of each shape
        self._indexed = 0  # messages
        self._proven: set[Hashable] = set()

    def text(self, conversation: Conversation, settings: str) -> str:
        """Return the prompt. `settings` has to differ whenever the conversation's tools or options do."""
        messages = conversation.messages
        dated = settings, datetime.date.today()  # some templates write the date
        known = len(self._messages)
        if dated != self._settings or common_length(self._messages, messages) < known:
            self._forget()
        try:
            self._text = self._next_text(conversation)
        except UserError:
            self._forget()
            raise
        self._messages = messages
        self._settings = dated
        return self._text

    def joint(self, conversation: Conversation) -> Joint | None:
        """Return the joint of the conversation that `text` has just been given."""
        if self._window:
            joint = self._renderer.joint(self._window)
            if joint and self._text.endswith(joint.following):
                return joint
        return self._renderer.joint(conversation)

    def _next_text(self, conversation: Conversation) -> str:
        was_unproven = self._window is not None
        self._window = None
        messages = conversation.messages
        known = len(self._messages)
        constants = None
        if self._takes_windows and known > _MOST_MESSAGES_WITHOUT_WINDOWS:
            constants = _constants_of(self._renderer.template_source)
        if constants is None or len(messages) == known or messages[known]["role"] != "assistant":
            return self._whole(conversation)

        self._index(constants)
        kept = self._kept_messages()
        window = conversation.holding([*kept, *messages[known:]])
        added = self._added(conversation.holding(kept), window)
        if added is None or len(self._text) + len(added) > MOST_CHARACTERS:
            return self._whole(conversation)

        text = self._text + added
        new_shape = _shape(messages[known:], constants)
        case = len(self._latest), self._shapes[-1], new_shape, (known - len(kept)) % 2, len(messages).bit_length()
        if case in self._proven and known > self._proven_up_to(conversation, constants):
            self._window = window
            return text
        whole = self._whole(conversation)
        if whole == text:
            self._proven.add(case)
        else:
            self._takes_windows = False
            if was_unproven:
                self._notes.add(FAR_REACHING_NOTE)
        return whole

    def _whole(self, conversation: Conversation) -> str:
        return self._renderer.prompt(conversation).prompt

    def _added(self, before: Conversation, after: Conversation) -> str | None:
        """Return the text that the template appends, or None if it refuses the window or rewrites a part of it."""
        try:
            earlier, later = self._whole(before), self._whole(after)
        except UserError:
            return None
        if not later.startswith(earlier):
            return None
        return later[len(earlier) :]

    def _index(self, constants: _Constants) -> None:
        """Take note of the exchanges that have come since the last call."""
        messages = self._messages
        self._starts += [at for at in range(self._indexed, len(messages)) if messages[at]["role"] == "assistant"]
        self._indexed = len(messages)
        for number in range(max(len(self._shapes) - 1, 0), len(self._starts)):  # the last one may have grown
            self._shapes[number:] = [_shape(self._exchange(number), constants)]
            self._latest[self._shapes[number]] = number

    def _exchange(self, number: int) -> Sequence[Message]:
        if number + 1 < len(self._starts):
            return self._messages[self._starts[number] : self._starts[number + 1]]
        return self._messages[self._starts[number] :]

    def _kept_messages(self) -> Sequence[Message]:
        if not self._starts:
            return self._messages
        kept = list(self._messages[: self._starts[0]])
        for number in sorted({*self._latest.values(), *range(len(self._starts))[-2:]}):
            kept += self._exchange(number)
        return kept

    def _proven_up_to(self, conversation: Conversation, constants: _Constants) -> int:
        """Return the length up to which each turn is proven. Twice a number covers one that counts exchanges."""
        variables = json.dumps([self._renderer.template_arguments, conversation.options], default=str)
        largest = max([constants.largest_number, *map(int, re.findall(r"(?<=[ \[])\d{1,9}(?=[,\]}])", variables))])
        return _MOST_MESSAGES_WITHOUT_WINDOWS + _MESSAGES_TO_PROVE + 2 * largest


def _shape(exchange: Sequence[Message], constants: _Constants) -> Hashable:
    """Return what a template could treat an exchange differently for."""
    shapes = []
    for message in exchange:
        content = message["content"]
        found = tuple(word for word in constants.searched if word in content)
        ends = tuple((content.startswith(word), content.endswith(word)) for word in found)
        shapes.append((message_shape(message), found, ends, constants.compared & {content}))
    return tuple(shapes)


@lru_cache(maxsize=4)
def _constants_of(source: str) -> _Constants | None:
    """Return None for a template that Jinja alone cannot parse."""
    try:
        tree = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).parse(_GENERATION_TAG.sub("", source))
    except jinja2.TemplateSyntaxError:
        return None
    values = [node.value for node in tree.find_all(nodes.Const)]
    largest = max((int(value) for value in values if isinstance(value, int | float)), default=0)
    searched = {node.value for node in _search_terms(tree) if isinstance(node, nodes.Const)}
    words = tuple(sorted(word for word in searched if isinstance(word, str) and word.strip()))
    return _Constants(largest, words, frozenset(value for value in values if isinstance(value, str)))


def _search_terms(tree: nodes.Template) -> Iterator[nodes.Node]:
    """Yield the left side of each `in`, and the arguments of each method, such as `startswith` or `split`."""
    for comparison in tree.find_all(nodes.Compare):
        if comparison.ops[0].op in ("in", "notin"):
            yield comparison.expr
    for call in tree.find_all(nodes.Call):
        if isinstance(call.node, nodes.Getattr):
            yield from call.args
