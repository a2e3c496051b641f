"""The classes that verl's agent loops are written with. Such a loop works in token ids."""

import asyncio
import dataclasses
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from omegaconf import OmegaConf
from pydantic import BaseModel, ConfigDict

from megaflow.agents.model import AgentModel
from megaflow.agents.replies import ReplyReader
from megaflow.agents.task import AgentTask
from megaflow.agents.verl.tools import as_plain_schema
from megaflow.config.schema import Config
from megaflow.data.messages import read_messages
from megaflow.models.chat import probes
from megaflow.models.chat.conversation import Conversation
from megaflow.models.chat.renderer import Renderer
from megaflow.rewards.markers import split_reasoning

REGISTERED: dict[str, type] = {}
_OTHER_MASK_NOTE = (
    "an agent loop's response_mask marks another number of tokens than it sampled; "
    "what is trained is each sampled token, in the context in which it was sampled"
)


class AgentLoopMetrics(BaseModel):
    model_config = ConfigDict(extra="allow")


class AgentLoopOutput(BaseModel):
    model_config = ConfigDict(extra="allow", arbitrary_types_allowed=True)

    prompt_ids: list[int]
    response_ids: list[int]
    response_mask: list[int]
    response_logprobs: list[float] | None = None
    reward_score: float | None = None
    num_turns: int = 0
    metrics: Any = None
    extra_fields: dict[str, Any] = {}


@dataclasses.dataclass
class TokenOutput:
    token_ids: list[int]
    log_probs: list[float]
    stop_reason: str = "completed"
    routed_experts: None = None
    num_preempted: int = 0
    extra_fields: dict[str, Any] = dataclasses.field(default_factory=dict)


class ServerManager:
    def __init__(self, model: AgentModel, vocab: int) -> None:
        self._model = model
        self._vocab = vocab

    async def generate(
        self, request_id: Any = None, *, prompt_ids: Sequence[int], sampling_params: Mapping[str, Any], **media: Any
    ) -> TokenOutput:
        """Sample with the run's own settings. Only the stops and the length are taken from `sampling_params`."""
        if media.get("image_data") or media.get("video_data"):
            raise ValueError("megaflow trains on text alone")
        if not len(prompt_ids) or not 0 <= min(prompt_ids) <= max(prompt_ids) < self._vocab:
            raise ValueError(f"prompt_ids should be one or more token ids from 0 to {self._vocab - 1}")
        episode = self._model.episode
        length = sampling_params.get("max_new_tokens", sampling_params.get("max_tokens"))
        if length is not None and length < 1:
            raise episode.refuse("the loop asks for no more tokens")
        stop = sampling_params.get("stop") or ()
        stops = [stop] if isinstance(stop, str) else [str(text) for text in stop]
        stop_tokens = [int(token) for token in sampling_params.get("stop_token_ids") or ()]
        sampling = episode.sample(list(prompt_ids), length and int(length), stops, stop_tokens)
        response = (await self._model.on_episodes_loop(sampling, episode.take_back)).response
        return TokenOutput(response.tokens.tolist(), response.log_probs.tolist())


class AgentLoopBase:
    def __init__(
        self, trainer_config: Any, server_manager: ServerManager, tokenizer: Any, processor: None = None, **options: Any
    ) -> None:
        self.config = trainer_config.config
        self.rollout_config = self.config.actor_rollout_ref.rollout
        self.data_config = self.config.data
        self.apply_chat_template_kwargs = dict(self.config.data.apply_chat_template_kwargs)
        self.server_manager = server_manager
        self.tokenizer = tokenizer
        self.processor = processor
        self.loop = asyncio.get_running_loop()
        self._renderer: Renderer = trainer_config.renderer

    async def apply_chat_template(
        self, messages: Any, tools: Any = None, remove_system_prompt: bool = False, **media: Any
    ) -> list[int]:
        """Return a prompt's ids, or with `remove_system_prompt` those of messages that follow the assistant's turn."""
        renderer = self._renderer
        read = read_messages("messages", list(messages))
        if not remove_system_prompt:
            text = renderer.prompt(Conversation(read, tools or [], {}, set())).prompt
            return renderer.encoder.encode([text])[0]
        turn = probes.calling() if read[0]["role"] == "tool" and renderer.dialect.shows_tools else probes.ANSWERING
        joint = renderer.joint(Conversation([probes.ASKING, turn, *read], [], {}, set()))
        if joint is None:
            raise ValueError("the chat template rewrites the assistant's turn, so nothing can be appended to it")
        return renderer.encoder.following(joint.end, joint.following)

    async def process_vision_info(self, messages: Any) -> dict[str, Any]:
        return {}

    async def run(self, sampling_params: dict[str, Any], **row: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} has no method run")


def register(name: str) -> Callable[[type], type]:
    def add(loop: type) -> type:
        REGISTERED[name] = loop
        return loop

    return add


class FunctionCall(NamedTuple):
    name: str
    arguments: str


class ToolParser:
    """Whichever format a loop asks for, it gets the one that the chat template has been shown to write."""

    reader: ClassVar[ReplyReader]

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer

    @classmethod
    def get_tool_parser(cls, name: str | None, tokenizer: Any) -> "ToolParser":
        return cls(tokenizer)

    async def extract_tool_calls(self, ids: list[int], tools: Any = None) -> tuple[str, list[FunctionCall]]:
        schemas = [as_plain_schema(tool) for tool in tools or [probes.TOOL]]
        call_format = await asyncio.to_thread(lambda: self.reader.call_format)
        parsed = call_format.parse(split_reasoning(self.tokenizer.decode(ids))[1], schemas)
        return parsed.text, [FunctionCall(c.name, json.dumps(c.arguments)) for c in parsed.calls if not c.fault]


class LoopSurroundings(NamedTuple):
    """What a loop is made with. It stands where verl passes its wrapper of the config."""

    config: Any
    renderer: Renderer
    vocab: int

    @classmethod
    def of(cls, config: Config, renderer: Renderer, vocab: int) -> "LoopSurroundings":
        keys = dataclasses.asdict(config)
        lengths = {"prompt_length": config.data.max_prompt_length, "response_length": config.data.max_response_length}
        keys["rollout"] |= lengths
        keys["actor_rollout_ref"] = {name: keys[name] for name in ("model", "actor", "ref", "rollout")}
        return cls(OmegaConf.create(keys, flags={"allow_objects": True}), renderer, vocab)


async def run_verl_loop(
    loop_class: Any, options: Mapping[str, Any], surroundings: LoopSurroundings, task: AgentTask, model: AgentModel
) -> float | None:
    tokenizer = surroundings.renderer.encoder.tokenizer
    manager = ServerManager(model, surroundings.vocab)
    loop = loop_class(
        trainer_config=surroundings, server_manager=manager, tokenizer=tokenizer, processor=None, **options
    )
    sampling = model.episode.sampling
    parameters = {"temperature": sampling.temperature, "top_p": sampling.top_p, "top_k": sampling.top_k}
    extra_info = task.extra_info if isinstance(task.extra_info, dict) else {}
    known = {"raw_prompt": task.messages, "extra_info": task.extra_info, "index": extra_info.get("index", 0)}
    row = {"tools_kwargs": extra_info.get("tools_kwargs") or {}} | task.row | known
    result = await loop.run(parameters | {"logprobs": True}, **row)
    outputs = result if isinstance(result, list) else [result]
    if not outputs or not all(isinstance(output, AgentLoopOutput) for output in outputs):
        raise TypeError(f"{loop_class.__name__}.run returned {result!r:.80}, not an AgentLoopOutput or a list of them")
    remarks = model.episode.remarks
    remarks.extra_fields |= outputs[-1].extra_fields
    remarks.counts["num_turns"] = outputs[-1].num_turns
    sampled = sum(len(call.response.tokens) for call in model.episode.calls)
    if sum(sum(output.response_mask) for output in outputs) != sampled:
        remarks.notes.add(_OTHER_MASK_NOTE)
    return outputs[-1].reward_score
