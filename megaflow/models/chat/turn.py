"""Work out the text that a model would have to write, after the generation prompt, to produce a given message."""

from collections.abc import Callable, Sequence

from megaflow.errors import UserError
from megaflow.models.chat import probes
from megaflow.models.chat.conversation import REASONING, REASONING_TAG, Message
from megaflow.models.chat.proof import first_lost, message_pieces
from megaflow.models.chat.template import OTHER_TEMPLATE

type Write = Callable[[Sequence[Message], bool], str]  # the messages, and whether to open the assistant's turn

_LAST = probes.mark("last")


def written_turn(write: Write, closing_tag: str | None, messages: Sequence[Message], prompt: str) -> str:
    """Return the text of the last message, as it follows `prompt`. The caller checks that it is whole.

    Most templates simply extend the prompt. Some write the earlier messages differently once a reply follows them, so
    the reply is found after the last of those. Some cut the reply's reasoning, so it is put back in its place.
    """
    *history, message = messages
    pieces = message_pieces(message, len(history))
    whole = write(messages, False)
    turn = whole.removeprefix(prompt) if whole.startswith(prompt) else None
    if turn is not None and not first_lost(pieces, turn):
        return turn

    def after_history(*reply: Message) -> str:
        return write([*history[:-1], {**history[-1], "content": _LAST}, *reply], not reply).partition(_LAST)[2]

    opening = after_history()
    following = after_history(message)
    if turn is None and following and following.startswith(opening):
        turn = following.removeprefix(opening)
        if not first_lost(pieces, turn):
            return turn
    rebuilt = _rebuilt(after_history, opening, closing_tag, message, len(history))
    if rebuilt is not None:
        return rebuilt
    if turn is None:
        raise UserError(
            f"the chat template writes message {len(messages)} so that it cannot follow the prompt for generating it; "
            f"{OTHER_TEMPLATE}"
        )
    return turn


def _rebuilt(
    after_history: Callable[..., str], opening: str, closing_tag: str | None, message: Message, index: int
) -> str | None:
    """Return the message's own words in the frame that the template puts around a mark, if they fit there."""
    header, found, _ = after_history(probes.ANSWERING).partition(probes.ANSWER)
    lead = header.removeprefix(opening) if header.startswith(opening) else ""
    has_reasoning = REASONING in message or REASONING_TAG.search(message["content"])
    tag = _last_tag(opening)
    if has_reasoning and tag and tag[1] == "/":
        raise UserError(
            f"message {index + 1} has reasoning, but the prompt for it closes the reasoning at once; "
            "remove the reasoning, or turn it on with the template's own argument, such as enable_thinking"
        )
    if not found or (has_reasoning and REASONING_TAG.search(lead)):
        return None
    thought = ""
    answer = message["content"]
    if tag and tag[1] != "/" and not lead:
        thought, answer = _inside_reasoning(message, tag, opening, header)
    elif REASONING in message and closing_tag:
        thought = f"{closing_tag.replace('/', '')}\n{message[REASONING].strip()}\n{closing_tag}\n\n"
    bare = {name: value for name, value in message.items() if name != REASONING}
    frame = after_history(bare | {"content": probes.ANSWER if answer else ""})
    if not frame.startswith(header):
        return None
    return lead + thought + frame.removeprefix(header).replace(probes.ANSWER, answer, 1)


def _inside_reasoning(message: Message, tag: str, opening: str, header: str) -> tuple[str, str]:
    """Split a message, for a prompt that has opened its reasoning, into the rest of that reasoning and the answer."""
    closing_tag = f"{tag[0]}/{tag[1:]}"
    content = message["content"]
    if REASONING not in message and (closing_tag in content or content.lstrip().startswith(tag)):
        content = content.lstrip().removeprefix(tag)
        content = content.lstrip() if opening[-1].isspace() else content
        answer = content.partition(closing_tag)[2].lstrip()
        return content[: len(content) - len(answer)], answer
    if _last_tag(header) == closing_tag:  # the template shows how it closes reasoning
        closing = header[header.rindex(closing_tag) :]
    else:
        closing = f"\n{closing_tag}\n\n" if opening.endswith("\n") else closing_tag
    return message.get(REASONING, "").strip() + closing, content


def _last_tag(text: str) -> str | None:
    """Return the tag of reasoning with which a text ends, if it ends with one."""
    tags: list[str] = REASONING_TAG.findall(text)
    return tags[-1] if tags and text.rstrip().endswith(tags[-1]) else None
