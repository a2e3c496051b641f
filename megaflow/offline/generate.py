"""`megaflow generate`: SGLang replicas over a file of prompts."""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import pyarrow
import torch

from megaflow.agents.check import agent_faults
from megaflow.agents.loops import AgentSetup
from megaflow.cluster.group import WorkerSettings
from megaflow.cluster.pools import Pools
from megaflow.cluster.session import is_embedded, ray_session
from megaflow.config.keys import with_values
from megaflow.config.schema import Config
from megaflow.config.schema.rollout import RolloutConfig
from megaflow.data.fields import response_column
from megaflow.data.journal import Journal, journal_folder
from megaflow.data.output import Output
from megaflow.data.prompts import Prompts, load_prompts
from megaflow.engines.sglang.refusals import engine_faults
from megaflow.engines.sglang.settings import EngineSettings, Sampling, require_readable
from megaflow.errors import UserError, refuse
from megaflow.experience.agents import Agents
from megaflow.models.chat.load import for_chat, load_renderer
from megaflow.models.chat.renderer import Renderer
from megaflow.models.hub import Model
from megaflow.models.tokenizer import load_tokenizer, stop_tokens
from megaflow.offline.episodes import EPISODES_COLUMN, episode_columns, play_rows
from megaflow.offline.readable_model import ReadableModel, readable_model
from megaflow.preflight.agents import context_of, load_agents
from megaflow.preflight.decisions import max_logprob_gap
from megaflow.preflight.device import card_bytes, choose_device, choose_dtype
from megaflow.preflight.memory import Budget
from megaflow.preflight.placement import Placement
from megaflow.preflight.replicas import with_replicas_per_gpu
from megaflow.roles.role import Deployment
from megaflow.roles.rollout import Rollout
from megaflow.roles.specs import ROLLOUT
from megaflow.tracking.console import Progress, notice, say

# Each block of requests ends with a few long responses running alone, so a block fills the replicas several times.
_FILLS_A_BLOCK = 8
_ROLES = {"rollout": ROLLOUT}


def generate(config: Config, overwrite: bool = False) -> None:
    # A training recipe's pools are for roles that are not here.
    path = config.data.path or config.data.train_files
    config = with_values(config, {"data.path": path, "placement.pools": {}, "placement.roles": {}})
    refuse(_faults(config))
    device = choose_device(config)
    placement = Placement.of(config, _ROLES, torch.cuda.device_count() if device == "cuda" else 0)
    output = Output(config.data, dict.fromkeys(_added_columns(config), pyarrow.list_(pyarrow.string())), overwrite)
    with readable_model(config.model, journal_folder(output.path)) as readable:
        _generate(with_values(config, {"trainer.device": device}), readable, placement, output)


def _generate(config: Config, readable: ReadableModel, placement: Placement, output: Output) -> None:
    data = config.data
    device = config.trainer.device
    column = response_column(data)
    has_agents = config.rollout.has_agents
    model = readable.model
    require_readable(model, f"model.path={config.model.path}")
    refuse(placement.faults(config, _ROLES, {"rollout": model.spec}))
    tokenizer = load_tokenizer(model, "model.path", config.model.trust_remote_code)
    renderer = load_renderer(config, model, tokenizer)
    prompts = _prompts(config, model, renderer, _added_columns(config))
    model = for_chat(
        model, config, renderer, bool(prompts.findings.templated) or (has_agents and renderer.has_template)
    )
    agents = _agents(config, model, tokenizer, prompts) if has_agents else None
    max_length = agents.context if agents else prompts.longest + data.max_response_length
    settings = EngineSettings(
        model=model,
        config=_decided_rollout(config, placement, model, len(prompts), max_length),
        dtype=getattr(torch, choose_dtype(config, device)),
        device_type=device,
        max_length=max_length,
        max_requests=len(prompts) * config.rollout.n,
        stop_tokens=stop_tokens(model, tokenizer),
        seed=config.trainer.seed,
        reads_weights=True,
    )
    depends_on = _what_samples_depend_on(config, readable.files, prompts)
    with closing(Journal(output.path, len(prompts), depends_on)) as journal:
        if done := len(prompts) - len(journal.missing()):
            say(f"resuming with {done} of {len(prompts)} rows done, from {journal.folder}")
        if done < len(prompts):
            with _rollout(config, replace(settings, first_step=done), placement, journal.folder / "logs") as rollout:
                if agents:
                    with closing(Agents(agents, rollout)) as players:
                        play_rows(config, players, prompts, journal)
                else:
                    _sample(config, rollout, prompts, tokenizer, journal)

        def sampled(row: int) -> dict[str, list[str]]:
            return episode_columns(column, journal.responses(row)) if agents else {column: journal.responses(row)}

        output.write(prompts.row(row).columns | sampled(row) for row in range(len(prompts)))
        journal.remove()
    say(f"wrote {len(prompts)} rows with {config.rollout.n} response(s) each to {output.path}")


def _decided_rollout(config: Config, placement: Placement, model: Model, prompts: int, longest: int) -> RolloutConfig:
    """Return the rollout's keys, with the replicas that a plan would choose for one step of all the prompts."""
    values = {
        "rollout.free_cache_engine": False,
        "rollout.enable_rollout_routing_replay": False,
        "model.dtype": choose_dtype(config, config.trainer.device),
        "data.train_batch_size": prompts,
        "data.gen_batch_size": None,
        "algorithm.max_staleness": 0,
    }
    card = card_bytes(config, is_plan=False)
    budget = Budget(with_values(config, values), _ROLES, placement, {"rollout": model.spec}, longest, card)
    return with_replicas_per_gpu(budget).config.rollout


def _added_columns(config: Config) -> list[str]:
    return [response_column(config.data), *([EPISODES_COLUMN] if config.rollout.has_agents else [])]


def _sample(config: Config, rollout: Rollout, prompts: Prompts, tokenizer: Any, journal: Journal) -> None:
    how = config.rollout
    missing = journal.missing()
    sampling = Sampling(config.data.max_response_length, how.temperature, how.top_p, how.top_k)
    block = math.ceil(_FILLS_A_BLOCK * how.max_num_seqs * rollout.settings.replicas / how.n)
    progress = Progress("generated", len(prompts), len(prompts) - len(missing))
    cut_off = 0
    for first in range(0, len(missing), block):
        batch = prompts.batch(missing[first : first + block].tolist()).only("prompts", "row").repeat(how.n)
        samples = list(zip(batch["row"].tolist(), batch["sample"].tolist(), strict=True))
        unfinished: dict[int, dict[int, str]] = defaultdict(dict)
        for positions, piece in rollout.generate(batch, sampling, "generate").arrivals():
            texts = tokenizer.batch_decode(piece["responses"].tolist(), skip_special_tokens=True)
            finished = {}
            for position, text in zip(positions, texts, strict=True):
                row, sample = samples[position]
                unfinished[row][sample] = text
                if len(unfinished[row]) == how.n:
                    finished[row] = [text for _, text in sorted(unfinished.pop(row).items())]
            journal.add(finished)
            progress.add(len(finished))
            cut_off += int(piece["truncated"].sum())
    if cut_off:
        notice(f"{cut_off} of {len(missing) * how.n} responses ran into data.max_response_length={sampling.max_tokens}")


@contextmanager
def _rollout(config: Config, settings: EngineSettings, placement: Placement, logs: Path) -> Iterator[Rollout]:
    device = settings.device_type
    replicas = settings.config.replicas_on(placement.size("rollout"))
    say(f"starting {replicas} SGLang replica(s) on {'GPUs' if device == 'cuda' else 'the CPU'}")
    with ray_session() as environment, closing(Pools(placement.pools, device, config.placement.timeout_s)) as pools:
        if not is_embedded():
            pools.require_model(settings.model.folder)
        worker_settings = WorkerSettings(device, environment, logs.absolute(), config.trainer.call_timeout_s)
        rollout = Rollout(Deployment(pools, placement.pool_of_role, worker_settings, settings.dtype), settings)
        rollout.started.result()
        rollout.check_paths(max_logprob_gap(config, settings.dtype))
        yield rollout
        rollout.stop().result()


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
