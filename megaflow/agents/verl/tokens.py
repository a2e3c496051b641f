"""verl's builder of "continuous tokens", on the renderer that every other agent's prompts come from."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from megaflow.agents.requests import ChatRequest
from megaflow.agents.task import ToolCall
from megaflow.agents.tools.verl import as_plain_schema
from megaflow.agents.verl.parser import latest_tool_calls
from megaflow.agents.verl.server import TEXT_ALONE, current_episode
from megaflow.models.chat import probes
from megaflow.models.chat.conversation import Conversation, Message
from megaflow.models.chat.joint import Joint

_NO_NAME = "tool"


@dataclasses.dataclass(frozen=True)
class MergeResult:
    """The tokens of a sequence that has been added to, and how its mask has to change."""

    token_ids: list[int]
    appended_token_count: int
    kind: str = "context"  # or "assistant", if the model sampled them
    inserted_token_ids: list[int] = dataclasses.field(default_factory=list)
    removed_prefix_token_count: int = 0


class TokenBuilder:
    def supports_multimodal(self) -> bool:
        return False

    def build_initial_tokens(self, messages: Any, *, tools: Any = None, **media: Any) -> list[int]:
        if any(media.get(name) for name in ("images", "videos", "audios")):
            raise ValueError(TEXT_ALONE)
        current = current_episode()
        conversation = _conversation(messages, tools)
        current.tools = list(map(dict, conversation.tools)) or current.tools
        return current.renderer.encoder.encode([current.renderer.prompt(conversation).prompt])[0]

    def tokens_after_turn(self, messages: Any, tools: Any = None) -> list[int]:
        """Return the ids of messages that follow the stop token of the model's latest turn."""
        joint = _joint([probes.ASKING], list(messages), tools)
        return current_episode().renderer.encoder.following(joint.end, joint.following)

    def merge_context_tokens(
        self, previous_messages: Any, updated_messages: Any, runtime_token_ids: Sequence[int], *, tools: Any = None
    ) -> MergeResult:
        """Append what the template writes between the model's turn and its next."""
        renderer = current_episode().renderer
        previous = list(previous_messages)
        if list(updated_messages[: len(previous)]) != previous:
            raise ValueError("updated_messages should begin with previous_messages")
        joint = _joint(previous, list(updated_messages[len(previous) :]), tools)
        end = renderer.encoder.added_tokens[joint.end]
        kept = list(runtime_token_ids)
        # As in verl, a stop token that the template would not write here gives way to the one that it does.
        removed = int(kept[-1] != end and kept[-1] in renderer.endings.ids)
        del kept[len(kept) - removed :]
        inserted = [] if kept[-1:] == [end] else [end]
        following = renderer.encoder.following(joint.end, joint.following)
        return MergeResult(kept + inserted + following, len(following), "context", inserted, removed)

    def merge_assistant_tokens(
        self, runtime_token_ids: Sequence[int], assistant_token_ids: Sequence[int]
    ) -> MergeResult:
        return MergeResult([*runtime_token_ids, *assistant_token_ids], len(assistant_token_ids), "assistant")

    def align_response_metadata(
        self,
        merge_result: MergeResult,
        response_mask: Sequence[int],
        response_logprobs: Sequence[float] | None = None,
        *,
        assistant_logprobs: Sequence[float] | None = None,
    ) -> tuple[list[int], list[float] | None]:
        """Return the mask and the log-probs of the merged response. Tokens that were not sampled get 0 in both."""
        kept = len(response_mask) - merge_result.removed_prefix_token_count
        is_sampled = merge_result.kind == "assistant"
        added = len(merge_result.inserted_token_ids) + merge_result.appended_token_count
        mask = [*response_mask[:kept], *[int(is_sampled)] * added]
        if response_logprobs is None:
            return mask, None
        return mask, [*response_logprobs[:kept], *(assistant_logprobs or [0.0] * added)]


def _conversation(messages: Any, tools: Any) -> Conversation:
    schemas = [tool if isinstance(tool, dict) else as_plain_schema(tool) for tool in tools or ()]
    return current_episode().model.conversation.as_rendered(ChatRequest.of(list(messages), schemas))


def _joint(previous: list[Any], added: list[Any], tools: Any) -> Joint:
    current = current_episode()
    if not added or any(message.get("role") == "assistant" for message in added):
        raise ValueError("what follows the model's turn should be one or more messages, and none of the assistant's")
    replies = [message for message in added if message.get("role") == "tool"]
    has_turn = previous[-1].get("role") == "assistant"
    if replies and current.renderer.dialect.shows_tools and not (has_turn and previous[-1].get("tool_calls")):
        previous = [*previous[: len(previous) - has_turn], _turn_answered_by(replies)]
    elif not has_turn:
        previous = [*previous, probes.ANSWERING]
    calls = iter(previous[-1].get("tool_calls") or ())
    added = [_of_call(next(calls, {})) | message if message.get("role") == "tool" else message for message in added]
    joint = current.renderer.joint(_conversation([*previous, *added], tools))
    if joint is None:
        raise ValueError("the chat template rewrites the assistant's turn, so nothing can be appended to it")
    return joint


def _turn_answered_by(replies: list[Any]) -> Message:
    """Return a turn with a call for each reply. Some templates head a reply with the name or the id of its call."""
    written = iter(latest_tool_calls())
    calls = []
    for reply in replies:
        call = next(written, ToolCall(probes.CALL_ID, _NO_NAME, {}))
        calls.append(ToolCall(reply.get("tool_call_id") or call.id, reply.get("name") or call.name, {}))
    return {"role": "assistant", "content": "", "tool_calls": [call.in_openai_form() for call in calls]}


def _of_call(call: Any) -> dict[str, Any]:
    """Return the fields that a tool's reply takes from its call, unless it has them."""
    return {"name": call.get("function", {}).get("name"), "tool_call_id": call.get("id")}
