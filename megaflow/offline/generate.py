"""`megaflow generate`: SGLang replicas over a file of prompts."""

import bisect
import json
import math
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
import torch

from megaflow.agents.loops import AgentSetup, agent_faults
from megaflow.algorithms.failures import AGENT, POLICY
from megaflow.config.keys import with_values
from megaflow.config.schema import Config
from megaflow.config.schema.roles import ModelConfig
from megaflow.config.schema.rollout import RolloutConfig
from megaflow.data.fields import response_column
from megaflow.data.output import Journal, Output, journal_folder
from megaflow.data.prompts import Prompts, load_prompts
from megaflow.episode import Episode
from megaflow.errors import UserError, refuse
from megaflow.experience.agents import Agents
from megaflow.experience.feed import training_sampling
from megaflow.models.chat.renderer import Renderer
from megaflow.models.files import ADAPTER_CONFIG, weight_files
from megaflow.models.hub import Model
from megaflow.models.tokenizer import for_chat, load_renderer, load_tokenizer, stop_tokens
from megaflow.offline.convert.conversion import convert
from megaflow.offline.convert.sources import find_role
from megaflow.preflight.cluster_plan import ClusterPlan
from megaflow.preflight.decisions import card_bytes, max_logprob_gap, on_all_devices
from megaflow.preflight.inputs import context_of, load_agents
from megaflow.preflight.memory.budget import Budget
from megaflow.preflight.memory.fitting import with_replicas_per_gpu
from megaflow.preflight.placement import Placement
from megaflow.preflight.sglang_arguments import engine_faults
from megaflow.roles.rollout import Generation, Player
from megaflow.roles.specs import ROLLOUT
from megaflow.run.cluster import Cluster
from megaflow.sampling.settings import EngineSettings, require_readable
from megaflow.scoring.rule import transcripts_of
from megaflow.tracking.console import Progress, notice, say

_TRAINED_WEIGHTS = "*.distcp", "*.pt", "*.safetensors"
EPISODES_COLUMN = "episodes"

# Each block of requests ends with a few long responses running alone, so a block fills the replicas several times.
_FILLS_A_BLOCK = 8
_ROLES = {"rollout": ROLLOUT}


@contextmanager
def readable_model(keys: ModelConfig, scratch: Path) -> Iterator[tuple[Model, list[Path]]]:
    """Yield `model.path` as SGLang can read it, and its own weight files, by which a resumed command recognises it.

    A checkpoint is converted into a folder under `scratch`, which lasts as long as the block.
    """
    assert keys.path
    changes = keys.override_config
    named = Path(keys.path).expanduser().absolute()
    role = find_role(named, say) if _may_be_checkpoint(named) else None
    if role is None or not _may_be_checkpoint(role):  # a finished run means its `final/`
        model = Model.find(str(role or keys.path), config_changes=changes)
        yield model, weight_files(model.folder)
        return
    scratch.mkdir(exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(prefix="model-", dir=scratch, ignore_cleanup_errors=True) as folder:
            converted = Path(folder, "converted")
            convert(str(role), converted)
            files = sorted(file for pattern in _TRAINED_WEIGHTS for file in role.rglob(pattern))
            yield Model.find(str(converted), config_changes=changes), files
    finally:
        with suppress(OSError):  # it stays if responses are in it
            scratch.rmdir()


def _may_be_checkpoint(path: Path) -> bool:
    is_model = (path / "config.json").exists() or (path / ADAPTER_CONFIG).exists()
    return path.is_dir() and not is_model and any(path.iterdir())


def generate(config: Config, overwrite: bool = False) -> None:
    """Sample responses to the prompts in `data.path`, and write its rows with them to `data.output_path`."""
    config = with_values(config, {"data.path": config.data.path or config.data.train_files})
    refuse(_faults(config))
    config, placement = on_all_devices(config, _ROLES, samples=True)
    gap = max_logprob_gap(config, getattr(torch, config.model.dtype))
    config = with_values(config, {"trainer.max_logprob_gap": gap})
    output = Output(config.data, dict.fromkeys(_added_columns(config), pyarrow.list_(pyarrow.string())), overwrite)
    with readable_model(config.model, journal_folder(output.path)) as (model, files):
        _generate(config, model, files, placement, output)


def _generate(config: Config, model: Model, files: list[Path], placement: Placement, output: Output) -> None:
    data = config.data
    device = config.trainer.device
    column = response_column(data)
    has_agents = config.rollout.has_agents
    require_readable(model, f"model.path={config.model.path}")
    refuse(placement.faults(config, _ROLES, {"rollout": model.spec}))
    tokenizer = load_tokenizer(model, "model.path", config.model.trust_remote_code)
    renderer = load_renderer(config, model, tokenizer)
    prompts = _prompts(config, model, renderer, _added_columns(config))
    is_templated = bool(prompts.findings.templated) or (has_agents and renderer.has_template)
    model = for_chat(model, config, renderer, is_templated)
    agents = _agents(config, model, tokenizer, prompts) if has_agents else None
    max_length = agents.context if agents else prompts.longest + data.max_response_length
    settings = EngineSettings(
        model=model,
        config=_decided_rollout(config, placement, model, len(prompts), max_length),
        dtype=getattr(torch, config.model.dtype),
        device_type=device,
        max_length=max_length,
        max_requests=len(prompts) * config.rollout.n,
        stop_tokens=stop_tokens(model, tokenizer),
        seed=config.trainer.seed,
        reads_weights=True,
        takes_stop_strings=has_agents,
    )
    depends_on = _what_samples_depend_on(config, files, prompts)
    with closing(Journal(output.path, len(prompts), depends_on)) as journal:
        if done := len(prompts) - len(journal.missing()):
            say(f"resuming with {done} of {len(prompts)} rows done, from {journal.folder}")
        if done < len(prompts):
            replicas = settings.config.replicas_on(placement.size("rollout"))
            say(f"starting {replicas} SGLang replica(s) on {'GPUs' if device == 'cuda' else 'the CPU'}")
            plan = ClusterPlan(
                config=config,
                placement=placement,
                roles=_ROLES,
                models={"rollout": model},
                tokenizers={"actor": tokenizer},
                engine=replace(settings, first_step=done),
                logs=journal.folder.absolute() / "logs",
            )
            with Cluster(plan) as cluster:
                rollout = cluster.roles["rollout"]
                if agents:
                    with closing(Agents(agents, rollout)) as players:
                        players.pool.wait_until_up()
                        _sample(config, players, prompts, tokenizer, journal)
                else:
                    _sample(config, rollout, prompts, tokenizer, journal)

        def sampled(row: int) -> dict[str, list[str]]:
            texts = journal.responses(row)
            if agents:
                return {column: [json.loads(episode)["response"] for episode in texts], EPISODES_COLUMN: texts}
            return {column: texts}

        output.write(prompts.row(row).columns | sampled(row) for row in range(len(prompts)))
        journal.remove()
    say(f"wrote {len(prompts)} rows with {config.rollout.n} response(s) each to {output.path}")


def _decided_rollout(config: Config, placement: Placement, model: Model, prompts: int, longest: int) -> RolloutConfig:
    """Return the rollout's keys, with the replicas that a plan would choose for one step of all the prompts."""
    values = {
        "rollout.free_cache_engine": False,
        "rollout.enable_rollout_routing_replay": False,
        "data.train_batch_size": prompts,
        "data.gen_batch_size": None,
        "algorithm.max_staleness": 0,
    }
    card = card_bytes(config, is_plan=False)
    budget = Budget(with_values(config, values), _ROLES, placement, {"rollout": model.spec}, longest, card)
    return with_replicas_per_gpu(budget).config.rollout


def _added_columns(config: Config) -> list[str]:
    return [response_column(config.data), *([EPISODES_COLUMN] if config.rollout.has_agents else [])]


def _sample(config: Config, player: Player, prompts: Prompts, tokenizer: Any, journal: Journal) -> None:
    """Sample the rows that the journal lacks, and add them as they end.

    Agents' rows wait for their block's end, where too many failures of episodes or of a tool stop the command.
    """
    keys = config.rollout
    missing = journal.missing()
    if player.has_agents:
        block = math.ceil(keys.agent.max_concurrent / keys.n)
    else:
        block = math.ceil(_FILLS_A_BLOCK * keys.max_num_seqs * player.rollout.settings.replicas / keys.n)
    progress = Progress("generated", len(prompts), len(prompts) - len(missing))
    cut_off = 0
    # No block is left short, since one failure could be too large a share of it.
    for part in np.array_split(missing, max(len(missing) // block, 1)):
        rows = part.tolist()
        generation = player.generate(prompts.batch(rows).repeat(keys.n), training_sampling(config), "generate")
        if player.has_agents:
            generation.result()
        for groups in _whole_groups(generation, keys.n):
            journal.add({rows[group[0].task.group]: _texts(group, player.has_agents, tokenizer) for group in groups})
            progress.add(len(groups))
            cut_off += sum(each.is_truncated and not each.record for group in groups for each in group)
    if cut_off:
        limit = f"data.max_response_length={config.data.max_response_length}"
        notice(f"{cut_off} of {len(missing) * keys.n} responses ran into {limit}")


def _whole_groups(generation: Generation, size: int) -> Iterator[list[list[Episode]]]:
    """Yield the groups whose episodes have all ended, a few at a time."""
    unfinished: dict[int, list[Episode]] = defaultdict(list)
    for arrived in generation.arrivals():
        whole = []
        for episode in filter(lambda episode: not episode.part, arrived):
            group = unfinished[episode.task.group]
            bisect.insort(group, episode, key=lambda episode: episode.task.number)
            if len(group) == size:
                whole.append(unfinished.pop(episode.task.group))
        yield whole


def _texts(group: list[Episode], has_agents: bool, tokenizer: Any) -> list[str]:
    return list(map(_as_json, group)) if has_agents else transcripts_of(group, tokenizer)


def _as_json(episode: Episode) -> str:
    """Describe an agent's episode. Its `response` is the model's own words, so that `eval` scores those."""
    record = episode.record
    if record is None:
        return json.dumps({"response": "", "failed": True})
    has_failed = record["failure"] in (AGENT, POLICY)
    facts = {
        "response": "" if has_failed else record["own_words"],
        "text": record["text"],
        "returned": (record["verdict"] or {}).get("score"),
        "truncated": episode.is_truncated,
        "failed": has_failed,
    }
    return json.dumps(record["extra_info"] | facts)


def _faults(config: Config) -> Iterator[str]:
    if not config.model.path:
        yield "model.path is not set: give a Hugging Face name or folder"
    if config.model.lora.adapter_path:
        yield "generate applies no adapter: give the merged model, such as a run's final/, as model.path"
    if not config.data.path:
        yield "data.path is not set: give a Parquet, JSONL or JSON file of prompts"
    if not config.data.output_path:
        yield "data.output_path is not set: give the Parquet, JSONL or JSON file to write"
    if config.rollout.n > 1 and (config.rollout.temperature == 0 or config.rollout.top_k == 1):
        yield f"greedy decoding would give the same response rollout.n={config.rollout.n} times; set rollout.n=1"
    yield from engine_faults(config.rollout, trains=False)
    yield from agent_faults(config)


def _prompts(config: Config, model: Model, renderer: Renderer, added_columns: list[str]) -> Prompts:
    prompts = load_prompts("data.path", config.data.path, renderer, config.data)
    has_own_context = config.rollout.has_agents and config.rollout.max_model_len
    if config.rollout.has_agents:  # they get every column
        prompts.findings.unread_columns.clear()
    for line in *prompts.notices("data.path"), *prompts.findings.lines("data.path"):
        notice(line)
    length = prompts.longest + config.data.max_response_length
    if length > model.spec.max_length and not has_own_context:
        raise UserError(
            f"the longest prompt ({prompts.longest} tokens) and data.max_response_length make {length} tokens, "
            f"over the model's context of {model.spec.max_length}"
        )
    prompts.check_tokens(model.spec.vocab)
    for row in map(prompts.row, range(len(prompts))):
        for column in filter(row.columns.__contains__, added_columns):
            remedy = "name a new one with data.response_key" if column == added_columns[0] else "rename it"
            raise UserError(f"{row.origin} already has a column {column!r}; {remedy}")
    return prompts


def _agents(config: Config, model: Model, tokenizer: Any, prompts: Prompts) -> AgentSetup:
    context = context_of(config, prompts.longest, [model.spec.max_length])
    if context > model.spec.max_length:
        raise UserError(f"rollout.max_model_len={context} is over the model's context of {model.spec.max_length}")
    setup, found = load_agents(config, model, tokenizer, context, [prompts])
    for line in found.notes:
        notice(line)
    return setup


def _what_samples_depend_on(config: Config, weight_files: list[Path], prompts: Prompts) -> dict[str, Any]:
    weights = [(str(path), path.stat().st_mtime_ns) for path in weight_files]
    keys = config.rollout
    agent = keys.agent
    loops = [agent.function, agent.environment, agent.agent_loop_config_path, keys.default_agent_loop]
    agents = [*loops, agent.keep_reasoning, agent.max_turn_tokens, keys.max_model_len, asdict(keys.multi_turn)]
    return {
        "set of prompts": prompts.digest(),
        "model": weights,
        "model.override_config": config.model.override_config or None,
        "agent": agents if keys.has_agents else None,
        "data.max_response_length": config.data.max_response_length,
        "trainer.seed": config.trainer.seed,
        **{f"rollout.{name}": getattr(config.rollout, name) for name in ("n", "temperature", "top_p", "top_k")},
    }
