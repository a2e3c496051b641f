"""The classes that verl's agent loops are written with. Such a loop works in token ids."""

import asyncio
import dataclasses
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from pydantic import BaseModel, ConfigDict

from megaflow.agents.requests import ChatRequest
from megaflow.agents.task import ToolCall
from megaflow.agents.tools.verl import as_plain_schema
from megaflow.agents.verl.services import TEXT_ALONE, ServerManager, current_episode, latest_tool_calls
from megaflow.models.chat import probes
from megaflow.models.chat.conversation import Conversation, Message
from megaflow.models.chat.turns import Joint

_NO_NAME = "tool"

type Merged = tuple[MergeResult, list[int], list[float] | None]  # with the response's mask and log-probs

REGISTERED: dict[str, type] = {}


@dataclasses.dataclass(frozen=True)
class MergeResult:
    """The tokens of a sequence that has been added to, and how its mask has to change."""

    token_ids: list[int]
    appended_token_count: int
    kind: str = "context"  # or "assistant", if the model sampled them
    inserted_token_ids: list[int] = dataclasses.field(default_factory=list)
    removed_prefix_token_count: int = 0


class TokenBuilder:
    """verl's builder of "continuous tokens", on the renderer that every other agent's prompts come from."""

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


class AgentLoopMetrics(BaseModel):
    model_config = ConfigDict(extra="allow")

    generate_sequences: float = 0.0
    tool_calls: float = 0.0
    compute_score: float = 0.0
    num_preempted: int = -1


class AgentLoopOutput(BaseModel):
    model_config = ConfigDict(extra="allow", arbitrary_types_allowed=True)

    prompt_ids: list[int]
    response_ids: list[int]
    response_mask: list[int]
    response_logprobs: list[float] | None = None
    routed_experts: Any = None
    multi_modal_data: dict[str, Any] | None = None
    reward_score: float | None = None
    num_turns: int = 0
    metrics: AgentLoopMetrics | None = AgentLoopMetrics()
    extra_fields: dict[str, Any] = {}
    mm_processor_kwargs: dict[str, Any] | None = None
    mm_processor_output: Any = None


@dataclasses.dataclass
class DictConfigWrap:
    config: Any


class AgentLoopBase:
    """It has the methods of verl 0.9.1's class, and `apply_chat_template` of earlier releases."""

    def __init__(
        self,
        trainer_config: DictConfigWrap,
        server_manager: ServerManager,
        tokenizer: Any,
        processor: None = None,
        dataset_cls: None = None,
        data_config: DictConfigWrap | None = None,
        hf_model_type: str | None = None,
        **options: Any,
    ) -> None:
        self.config = trainer_config.config
        self.rollout_config = self.config.actor_rollout_ref.rollout
        self.data_config = self.config.data
        self.apply_chat_template_kwargs = dict(self.config.data.apply_chat_template_kwargs)
        self.mm_processor_kwargs: dict[str, Any] = {}
        self.server_manager = server_manager
        self.tokenizer = tokenizer
        self.processor = processor
        self.dataset_cls = dataset_cls
        self.continuous_token_builder = TokenBuilder()
        self.loop = asyncio.get_running_loop()

    async def run(self, sampling_params: dict[str, Any], **row: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} has no method run")

    async def ct_build_initial_tokens(self, messages: Any, tools: Any = None, **media: Any) -> list[int]:
        """Return a prompt's ids. Unlike verl, it never cuts the prompt."""
        return self.continuous_token_builder.build_initial_tokens(messages, tools=tools, **media)

    async def ct_merge_context_msg(
        self,
        previous_messages: Any,
        updated_messages: Any,
        runtime_token_ids: Sequence[int],
        response_mask: Sequence[int],
        response_logprobs: Sequence[float] | None = None,
        tools: Any = None,
    ) -> Merged:
        builder = self.continuous_token_builder
        merged = builder.merge_context_tokens(previous_messages, updated_messages, runtime_token_ids, tools=tools)
        mask, log_probs = builder.align_response_metadata(merged, response_mask, response_logprobs)
        episode = current_episode().model.episode
        if len(mask) >= episode.sampling.max_tokens:  # verl's loops end here, without another call
            episode.refuse(f"the episode has used its {episode.sampling.max_tokens} tokens")
        return merged, mask, log_probs

    async def ct_merge_assistant_token(
        self,
        runtime_token_ids: Sequence[int],
        assistant_token_ids: Sequence[int],
        response_mask: Sequence[int],
        response_logprobs: Sequence[float] | None = None,
        assistant_logprobs: Sequence[float] | None = None,
    ) -> Merged:
        builder = self.continuous_token_builder
        merged = builder.merge_assistant_tokens(runtime_token_ids, assistant_token_ids)
        mask, log_probs = builder.align_response_metadata(
            merged, response_mask, response_logprobs, assistant_logprobs=assistant_logprobs
        )
        return merged, mask, log_probs

    async def apply_chat_template(
        self, messages: Any, tools: Any = None, remove_system_prompt: bool = False, **media: Any
    ) -> list[int]:
        """Return a prompt's ids, or with `remove_system_prompt` those of messages that follow the assistant's turn."""
        if remove_system_prompt:
            return self.continuous_token_builder.tokens_after_turn(messages, tools)
        return await self.ct_build_initial_tokens(messages, tools, **media)

    # verl's loops call the rest also for text.

    async def process_multi_modal_info(self, messages: Any) -> dict[str, Any]:
        return {}

    async def process_vision_info(self, messages: Any) -> dict[str, Any]:
        return {}

    def _get_mm_processor_kwargs(self, audio_data: Any = None) -> dict[str, Any]:
        return {}

    def _assert_mm_supported(self, has_multi_modal: bool) -> None:
        if has_multi_modal:
            raise ValueError(TEXT_ALONE)

    @staticmethod
    def build_sglang_video_payload(videos: Any, mm_inputs: Any) -> None:
        return None


def register(name: str) -> Callable[[type], type]:
    def add(loop: type) -> type:
        REGISTERED[name] = loop
        return loop

    return add


@contextmanager
def simple_timer(name: str, timings: dict[str, float]) -> Iterator[None]:
    began = time.perf_counter()
    yield
    timings[name] = timings.get(name, 0) + time.perf_counter() - began


def rollout_trace_op(function: Callable[..., Any]) -> Callable[..., Any]:
    """Leave a function as it is, since megaflow has no tracing."""
    return function
