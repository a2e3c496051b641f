"""Make a verl loop for each episode, as verl does, run it, and apply its outputs to the episode.

The outputs say which sampled tokens are trained, with which score, and hold the loop's metrics.
"""

import dataclasses
import inspect
import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
from hydra.utils import instantiate
from omegaconf import DictConfig, OmegaConf

from megaflow.agents.chat import AgentModel
from megaflow.agents.recorder import ModelCall, Remarks
from megaflow.agents.replies import ReplyReader
from megaflow.agents.task import AgentTask
from megaflow.agents.threads import users_traceback
from megaflow.agents.tools.kinds import Tool
from megaflow.agents.verl.loops import AgentLoopBase, AgentLoopMetrics, AgentLoopOutput, DictConfigWrap
from megaflow.agents.verl.needs import missing_from
from megaflow.agents.verl.services import (
    CONFIGURED,
    CURRENT,
    LoopCall,
    LoopEpisode,
    ServerManager,
    ToolListWrap,
    for_loops,
)
from megaflow.config.schema import Config
from megaflow.config.secrets import each_text
from megaflow.errors import UserError
from megaflow.models.chat.renderer import Renderer
from megaflow.packing.prefixes import common_length
from megaflow.rewards.verdicts import Failure, to_verdict

# Keys that verl's loops read, and that mean nothing here.
_ROLLOUT_KEYS = {"name": "sglang", "mode": "async", "full_determinism": False, "calculate_log_probs": True}
_MULTI_TURN_KEYS = {
    "interaction_config_path": None,
    "use_inference_chat_template": False,
    "tokenization_sanity_check_mode": "disable",
}

_NOT_SAMPLED_NOTE = (
    "an agent loop's response_mask has a 1 for tokens that the model did not sample. Only sampled tokens are trained"
)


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


def apply_outputs(outputs: Sequence[AgentLoopOutput], current: LoopEpisode) -> dict[str, Any] | float | None:
    """Return the last output's result, as an agent function would."""
    episode = current.model.episode
    remarks = episode.remarks
    last = outputs[-1]
    masks: dict[ModelCall, np.ndarray] = {}
    owners: dict[ModelCall, AgentLoopOutput] = {}
    for output in outputs:
        # Two calls may have sampled the same reply, so those that no output trains yet come first.
        calls = [each for each in current.calls if each.call in episode.calls]
        calls.sort(key=lambda each: each.call in masks and bool(masks[each.call].any()))
        for call, mask in _masks_in(output, calls, current).items():
            if call not in masks or (mask.any() and not masks[call].any()):
                owners[call] = output
            masks[call] = masks.get(call, False) | mask

    if masks:
        episode.keep_only(masks)
    for call in episode.calls:
        call.trained = masks.get(call, np.zeros(len(call.response.tokens), bool))
    # An output without a score gets the last one's, as in verl. One with another score is a sample of its own.
    samples = [output for output in outputs if any(owner is output for owner in owners.values())]
    scored = samples[-1] if samples and samples[-1].reward_score is not None else last
    for output in samples:
        if output is not scored and output.reward_score not in (None, scored.reward_score):
            verdict = to_verdict(_result(output))
            if isinstance(verdict, Failure):
                raise ValueError(f"an output's reward_score is {verdict.detail}; it should be a finite number")
            episode.score_apart([call for call in episode.calls if owners[call] is output], verdict)

    remarks.extra_fields |= last.extra_fields
    remarks.counts["num_turns"] = last.num_turns
    if len(outputs) > 1:
        remarks.extra_fields["output_scores"] = [output.reward_score for output in outputs]
    _add_metrics(outputs, remarks)
    return _result(scored)


def _result(output: AgentLoopOutput) -> dict[str, Any] | float | None:
    reported = _reported(output)
    if output.reward_score is None or not reported:
        return output.reward_score
    return {**reported, "score": output.reward_score}


def _reported(output: AgentLoopOutput) -> Mapping[str, Any]:
    reported = output.extra_fields.get("reward_extra_info")
    return reported if isinstance(reported, Mapping) else {}


def _add_metrics(outputs: Sequence[AgentLoopOutput], remarks: Remarks) -> None:
    """Add up the outputs' metrics. Outputs that have the same ones have shared one dict, which counts once."""
    distinct: list[dict[str, Any]] = []
    for output in outputs:
        given: Any = output.metrics or {}
        metrics = given.model_dump(exclude_unset=True) if isinstance(given, AgentLoopMetrics) else dict(given)
        if metrics not in distinct:
            distinct.append(metrics)
    if outputs[-1].reward_score is None:  # or else they are in the verdict
        distinct.append(dict(_reported(outputs[-1])))
    for metrics in distinct:
        for name, value in metrics.items():
            if isinstance(value, Real | np.bool_) and math.isfinite(value):
                remarks.metrics[name] = remarks.metrics.get(name, 0.0) + float(value)
    remarks.tool_seconds += remarks.metrics.pop("tool_calls", 0.0)
    for measured_here in "generate_sequences", "num_preempted":
        remarks.metrics.pop(measured_here, None)


def _masks_in(output: AgentLoopOutput, calls: list[LoopCall], current: LoopEpisode) -> dict[ModelCall, np.ndarray]:
    """Return the mask of each call's reply that is a part of an output."""
    if len(output.response_mask) != len(output.response_ids) or not {0, 1}.issuperset(output.response_mask):
        raise ValueError(
            f"response_mask should have a 0 or a 1 for each of the {len(output.response_ids)} response_ids, "
            f"and it has {len(output.response_mask)} entries"
        )
    ids = np.array(output.prompt_ids + output.response_ids, np.int32)
    mask = np.array([0] * len(output.prompt_ids) + output.response_mask, bool)
    is_free = np.ones(len(ids), bool)  # of any call
    found: dict[ModelCall, np.ndarray] = {}

    def take(call: ModelCall, start: int, length: int) -> None:
        if length > 0 and is_free[start : start + length].all():
            is_free[start : start + length] = False
            found[call] = np.zeros(len(call.response.tokens), bool)
            found[call][:length] = mask[start : start + length]

    # A reply that is whole comes first, since one that was thrown away may begin as it does.
    places = [(each.call, *_in_its_context(each, ids)) for each in calls]
    for call, start, length in sorted(places, key=lambda place: (place[2] < len(place[0].response.tokens), -place[2])):
        is_cut = length < len(call.response.tokens)
        if not is_cut or start + length == len(ids) or not mask[start + max(length, 0)]:
            take(call, start, length)
    # The loop may have put a reply after another context than its own, or have tokenised its text again.
    for each in calls:
        if each.call not in found and (place := _place_of(each.call.response.tokens, ids, is_free & mask)) is not None:
            take(each.call, place, len(each.call.response.tokens))
    if (is_free & mask).any():
        tokenizer = current.renderer.encoder.tokenizer
        text = tokenizer.decode(ids[is_free & mask].tolist(), skip_special_tokens=True)
        for call in (each.call for each in calls if each.call not in found):
            reply = tokenizer.decode(call.response.tokens.tolist(), skip_special_tokens=True).strip()
            if reply and reply in text:
                found[call] = np.ones(len(call.response.tokens), bool)
                text = text.replace(reply, "", 1)
        for call, start, length in places:  # or have changed its end
            if call not in found:
                take(call, start, length)
        if not found:
            raise ValueError("response_mask marks tokens for training, but none of them is in a reply of `generate`")
        if text.strip():
            current.model.episode.remarks.notes.add(_NOT_SAMPLED_NOTE)
    return found


def _in_its_context(each: LoopCall, ids: np.ndarray) -> tuple[int, int]:
    """Return where a reply starts in a sequence that begins with its prompt, and how much of it is there."""
    start = len(each.path) - len(each.call.response.tokens)
    length = common_length(each.path, ids) - start
    return (start, length) if length > 0 else (0, 0)


def _place_of(reply: np.ndarray, ids: np.ndarray, is_wanted: np.ndarray) -> int | None:
    for start in np.flatnonzero((ids == reply[0]) & is_wanted).tolist():
        if np.array_equal(ids[start : start + len(reply)], reply):
            return int(start)
    return None
