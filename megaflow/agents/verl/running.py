"""Make a verl loop for each episode, as verl does, and run it."""

import dataclasses
import inspect
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from hydra.utils import instantiate
from omegaconf import DictConfig, OmegaConf

from megaflow.agents.model import AgentModel
from megaflow.agents.replies import ReplyReader
from megaflow.agents.task import AgentTask
from megaflow.agents.threads import users_traceback
from megaflow.agents.tools.kinds import Tool
from megaflow.agents.verl.loops import AgentLoopBase, AgentLoopOutput, DictConfigWrap
from megaflow.agents.verl.needs import missing_from
from megaflow.agents.verl.outputs import apply_outputs
from megaflow.agents.verl.server import CURRENT, LoopEpisode, ServerManager
from megaflow.agents.verl.tools import CONFIGURED, ToolListWrap, for_loops
from megaflow.config.schema import Config
from megaflow.config.secrets import each_text
from megaflow.errors import UserError
from megaflow.models.chat.renderer import Renderer

# Keys that verl's loops read, and that mean nothing here.
_ROLLOUT_KEYS = {"name": "sglang", "mode": "async", "full_determinism": False, "calculate_log_probs": True}
_MULTI_TURN_KEYS = {
    "interaction_config_path": None,
    "use_inference_chat_template": False,
    "tokenization_sanity_check_mode": "disable",
}


class LoopResources:
    """What all of a worker's verl loops are made with."""

    def __init__(
        self, config: Config, renderer: Renderer, reader: ReplyReader, vocab: int, tools: Mapping[str, Tool]
    ) -> None:
        self.renderer = renderer
        self.reader = reader
        self.vocab = vocab
        self.keys = config.rollout.multi_turn
        self.config = _in_verls_layout(config)
        self.tools = list(map(for_loops, tools.values()))
        if self.keys.tool_config_path:
            CONFIGURED[Path(self.keys.tool_config_path).expanduser().resolve()] = self.tools


class VerlLoop:
    """An agent that is a subclass of `AgentLoopBase`, with the options of its entry in the YAML list."""

    def __init__(self, loop_class: Any, options: Mapping[str, Any], resources: LoopResources) -> None:
        self._class = loop_class
        self._options = options
        self._resources = resources
        if hasattr(loop_class, "init_class"):  # older releases of verl set a class up once, before its instances
            tokenizer = resources.renderer.encoder.tokenizer
            try:
                loop_class.init_class(config=resources.config, tokenizer=tokenizer, processor=None)
            except Exception as error:
                raise UserError(f"{loop_class.__name__}.init_class fails:\n{users_traceback(error)}") from None

    async def checked(self) -> list[str]:
        """Refuse a loop that needs what megaflow lacks. Return notes on what it may need."""
        name = self._class.__name__
        try:
            loop = self._instance()
        except Exception as error:
            raise UserError(f"the agent loop {name} cannot be made:\n{users_traceback(error)}") from None
        run = getattr(type(loop), "run", None)
        if run is AgentLoopBase.run or not callable(run):
            raise UserError(f"the agent loop {name} has no method run")
        needs = missing_from(loop)
        if certain := [need.text for need in needs if need.is_certain]:
            raise UserError(
                f"the agent loop {name} needs what megaflow does not have: {', '.join(certain)}. "
                "docs/verl.md lists what a loop can use"
            )
        return [f"the agent loop {name} fails if it reads {need.text}, which is no key here" for need in needs]

    async def __call__(self, task: AgentTask, model: AgentModel) -> Any:
        resources = self._resources
        current = LoopEpisode(model, resources.renderer, resources.reader, resources.keys, resources.vocab, task.tools)
        CURRENT.set(current)  # each episode is a task, with a context of its own
        sampling = model.episode.sampling
        parameters = {"temperature": sampling.temperature, "top_p": sampling.top_p, "top_k": sampling.top_k}
        extra_info = task.extra_info if isinstance(task.extra_info, dict) else {}
        defaults = {"tools_kwargs": extra_info.get("tools_kwargs") or {}, "uid": f"{task.seed:08x}"}
        known = {"raw_prompt": task.messages, "extra_info": task.extra_info, "index": extra_info.get("index", 0)}
        try:
            result = await self._instance().run(
                parameters | {"repetition_penalty": 1.0, "logprobs": True}, **defaults | task.row | known
            )
        finally:
            if current.outage:
                raise current.outage
        outputs = result if isinstance(result, list) else [result]
        if not outputs or not all(isinstance(output, AgentLoopOutput) for output in outputs):
            raise TypeError(
                f"{self._class.__name__}.run returned {result!r:.80}, not an AgentLoopOutput or a list of them"
            )
        return apply_outputs(outputs, current)

    def _instance(self) -> Any:
        resources = self._resources
        given = {
            "trainer_config": DictConfigWrap(resources.config),
            "server_manager": ServerManager(),
            "tokenizer": resources.renderer.encoder.tokenizer,
            "processor": None,
            "hf_model_type": None,
            "dataset_cls": None,
            "data_config": DictConfigWrap(resources.config.data),
            "tools": ToolListWrap(list(resources.tools)),
        }
        parameters = inspect.signature(self._class).parameters
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            given = {name: value for name, value in given.items() if name in parameters}  # as older releases gave
        return self._class(**dict(_instantiated(self._options)) | given)


def _instantiated(options: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield the options as Hydra hands them over: a nested `_target_` is made, and a nested dict has attributes."""
    for name, value in options.items():
        if not isinstance(value, dict | list):
            yield name, value
            continue
        node = OmegaConf.create(each_text(value, lambda _, text: text.replace("${", "\\${")))  # it has been resolved
        yield name, instantiate(node) if "'_target_'" in repr(value) else node


def _in_verls_layout(config: Config) -> DictConfig:
    keys = dataclasses.asdict(config)
    lengths = {"prompt_length": config.data.max_prompt_length, "response_length": config.data.max_response_length}
    rollout = keys["rollout"] = _ROLLOUT_KEYS | keys["rollout"] | lengths
    multi_turn = rollout["multi_turn"] = _MULTI_TURN_KEYS | rollout["multi_turn"]
    for name in "max_parallel_calls", "max_tool_response_length":  # which verl's loops take for numbers
        multi_turn[name] = multi_turn[name] or sys.maxsize
    keys["actor_rollout_ref"] = {name: keys[name] for name in ("model", "actor", "ref", "rollout")}
    return OmegaConf.create(keys, flags={"allow_objects": True})
