"""The classes that verl's agent loops are written with. Such a loop works in token ids."""

import asyncio
import dataclasses
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from pydantic import BaseModel, ConfigDict

from megaflow.agents.verl.server import TEXT_ALONE, ServerManager, current_episode
from megaflow.agents.verl.tokens import MergeResult, TokenBuilder

type Merged = tuple[MergeResult, list[int], list[float] | None]  # with the response's mask and log-probs

REGISTERED: dict[str, type] = {}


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
