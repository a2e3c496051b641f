"""The plan's facts as lines for a person."""

import math
import shlex
from collections.abc import Iterator, Sequence

from megaflow.planning.facts import Facts
from megaflow.preflight.memory.budget import USABLE_SHARE
from megaflow.tracking.console import duration

_FREE = f"{1 - USABLE_SHARE:.0%} of a card free"
_SHOWN_DEVICES = 16
_SHOWN_CHARACTERS = 1200
_NOTABLE_SHARE = 0.1  # of a step


def lines_of(facts: Facts) -> Iterator[str]:
    yield f"flow={facts['flow']} on {'GPUs' if facts['device'] == 'cuda' else 'CPUs'}"
    if "roles" in facts:
        yield from _roles(facts)
    if "batch" in facts:
        yield from ["", "A step", f"  {facts['batch']}"]
    if "memory" in facts:
        yield from _memory(facts)
    if "time" in facts:
        yield from _time(facts)
    if "pace" in facts:
        yield from _pace(facts["pace"])
    if "data" in facts:
        yield from _data(facts)
    if "agents" in facts:
        yield from _agents(facts["agents"])
    for title, name in {"Notes": "notes", "Not checked": "skipped"}.items():
        yield from ["", title] if facts[name] else []
        for text in facts[name]:
            first, *further = text.split("\n")
            yield from [f"  - {first}", *(f"    {line}" for line in further)]
    if facts.get("layouts"):
        yield from _layouts(facts)
    elif _overfull_phases(facts):
        yield from ["", f"No layout on these devices fits with {_FREE}. Use more of them, or shorter sequences."]
    yield ""
    if not facts["faults"]:
        yield _verdict(facts)


def _overfull_phases(facts: Facts) -> list[str]:
    phases = facts.get("memory", {}).get("phases", ())
    return [f"the {phase['role']}'s {phase['phase']}" for phase in phases if not phase["fits"]]


def _verdict(facts: Facts) -> str:
    if overfull := _overfull_phases(facts):
        return f"The run would start, but by the estimates it runs out of memory in {' and '.join(overfull)}."
    if facts.get("layouts"):
        return "The run would start only if its sequences are shorter than the limits allow."
    return "No faults found."


def _layouts(facts: Facts) -> Iterator[str]:
    is_on_gpus = facts["device"] == "cuda"
    yield ""
    yield f"Layouts that fit{f' with {_FREE}' if is_on_gpus else ''}: the smallest change, and then the fastest"
    for rank, (overrides, estimate) in enumerate(zip(facts["layouts"], facts["layout_estimates"], strict=True), 1):
        yield f"  {rank}. {shlex.join(overrides)}"
        if is_on_gpus:
            step = duration(math.ceil(estimate["step_s"]))
            yield f"     an estimated {_size(estimate['peak_bytes'])}, and {step} a step besides sampling"


def _agents(agents: Facts) -> Iterator[str]:
    yield from ["", "Agents", *(f"  {name} takes {rows:,} row(s)" for name, rows in agents["rows"].items())]
    yield f"  a call's context has up to {agents['context']:,} tokens"
    if agents["tools"]:
        yield f"  the tools are {', '.join(agents['tools'])}"
    if agents["format"]:
        yield f"  the parser {agents['format']} reads a made-up call as the chat template writes it"


def _size(count: float) -> str:
    for power, name in (40, "TiB"), (30, "GiB"), (20, "MiB"):
        if count >= 2**power:
            return f"{count / 2**power:.1f} {name}"
    return f"{count / 2**10:.1f} KiB" if count else "nothing"


def _table(rows: Sequence[Sequence[object]]) -> Iterator[str]:
    widths = [max(len(str(row[column])) for row in rows) for column in range(len(rows[0]))]
    for row in rows:
        yield "  " + "  ".join(str(cell).ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()


def _words(values: Facts) -> str:
    return " ".join(f"{name} {value}" for name, value in values.items())


def _roles(facts: Facts) -> Iterator[str]:
    yield from ["", "Roles"]
    rows = []
    for name, role in facts["roles"].items():
        rows.append([name, f"{role['devices']} on {role['pool']}", _words(role.get("layout", {})), role["why"]])
    yield from _table(rows)
    for pool in dict.fromkeys(place["pool"] for place in facts["devices"]):
        places = [place for place in facts["devices"] if place["pool"] == pool]
        rows = [
            [place["rank"], place["node"], place["device"], *map(_words, place["roles"].values())] for place in places
        ]
        title = f"Pool {pool}"
        if len(rows) > _SHOWN_DEVICES:
            title += " (--json lists every rank)"
            rows[_SHOWN_DEVICES - 7 : -2] = [["..."] + [""] * (len(rows[0]) - 1)]
        yield from ["", title]
        yield from _table([["rank", "node", "device", *places[0]["roles"]], *rows])


def _memory(facts: Facts) -> Iterator[str]:
    card = facts["memory"]["card_bytes"]
    yield from ["", "Memory of the fullest device" + (f", which has {_size(card)}" if card else "")]
    rows = [["pool", "phase", "exact", "estimated", "total", ""]]
    for phase in facts["memory"]["phases"]:
        sizes = phase["exact_bytes"], phase["estimated_bytes"], phase["exact_bytes"] + phase["estimated_bytes"]
        verdict = "" if phase["fits"] else "DOES NOT FIT"
        rows.append([phase["pool"], f"{phase['role']}: {phase['phase']}", *map(_size, sizes), verdict])
    yield from _table(rows)
    yield "  Exact: weights, gradients, optimizer. Estimated: activations, cache, overhead."
    for name, role in facts["roles"].items():
        if card and "max_tokens" in role:
            yield f"  The {name} {_habits(role)}."
            yield f"  The {name}'s own tensors peak at an estimated {_size(role['estimated_peak_allocated_bytes'])}."
    yield ""
    if "host_memory" in facts:
        host = facts["host_memory"]
        yield (
            f"The fullest node needs {_size(sum(host.values()))} of host memory: {_size(host['offloaded_bytes'])} "
            f"offloaded, {_size(host['saving_bytes'])} during a save, and an estimated "
            f"{_size(host['processes_bytes'])} for processes."
        )
    if sync := facts["sync"]:
        tokens = facts["roles"]["rollout"]["estimated_cache_tokens"]
        yield f"SGLang's cache holds an estimated {tokens:,} tokens a replica."
        yield (
            f"A weight sync sends {_size(sync['bytes_sent'])} between devices. The engines take in "
            f"{_size(sync['bytes_received'])}, at most {_size(sync['most_bytes_received'])} a rank."
        )
    save_s = facts["estimated_save_s"]
    yield f"A checkpoint takes {_size(facts['checkpoint_bytes'])}, which is {duration(save_s)} of writing at 1 GiB/s."
    yield (
        f"A stop waits for the step and for the whole write, so Slurm's warning must allow a step and {save_s:,} s "
        "more: --signal=B:USR1@SECONDS, 300 by default."
    )


def _habits(role: Facts) -> str:
    """Say how a Megatron role uses its memory, whether by its keys or by the plan's choice."""
    recomputed = []
    if role["recomputed_layers"]:
        recomputed.append(f"{role['recomputed_layers']} layer(s) of a stage")
    if role["recomputes_logits"]:
        recomputed.append("its logits")
    words = f"takes micro-batches of {role['max_tokens']:,} tokens"
    if recomputed:
        words += f", recomputes {' and '.join(recomputed)},"
    return f"{words} and offloads {', '.join(role['offloads']) or 'nothing'}"


def _time(facts: Facts) -> Iterator[str]:
    time = facts["time"]
    yield from ["", f"A step takes an estimated {duration(time['step_s'])} on H100s"]
    yield from _table([[f"{phase['role']}: {phase['phase']}", duration(phase["seconds"])] for phase in time["phases"]])
    response = f"{time['mean_response_length']:,.0f}"
    if time["mean_prompt_length"]:
        prompt = f"{time['mean_prompt_length']:,.0f}"
        yield f"  That is for prompts of {prompt} tokens and responses of {response}, on average."
        if not time["is_response_length_given"]:
            yield "  The latter is an assumption: give a run's response_length/mean as --mean-response-length."
    else:
        yield f"  That is for examples of {response} tokens, on average."
    if time["scheduler_bound_s"] > time["step_s"] * _NOTABLE_SHARE:
        yield f"  For {duration(time['scheduler_bound_s'])} of the sampling, SGLang's scheduler is slower than the GPU."
    yield "  Rewards, judges, tools, validation and saving are left out."
    if len(facts["devices"]) > 1:
        yield "  The rates between GPUs are guesses."


def _pace(paces: Facts) -> Iterator[str]:
    yield from ["", "A full micro-batch on one rank, estimated for an H100"]
    rows = [
        [name, f"{pace['tokens']:,}", f"{pace['gpu_s'] * 1000:,.0f} ms", f"{pace['host_s'] * 1000:,.0f} ms"]
        for name, pace in paces.items()
    ]
    yield from _table([["role", "tokens", "GPU", "host"], *rows])
    for name, pace in paces.items():
        if pace["is_host_bound"]:
            yield (
                f"  The {name}'s GPUs will wait for the host to launch kernels. Give a rank more tokens: "
                "larger micro-batches and mini-batches, or less TP."
            )
        if pace["faster_layout"]:
            yield f"  This fits, and should be faster: {shlex.join(pace['faster_layout'])}"


def _data(facts: Facts) -> Iterator[str]:
    data = facts["data"]
    text = facts["data"]["first_row"]
    if len(text) > _SHOWN_CHARACTERS:
        text = f"{text[: _SHOWN_CHARACTERS // 2]} ... {text[-_SHOWN_CHARACTERS // 2 :]}"
    yield from ["", "Data"]
    yield (
        f"  {data['rows']:,} training rows ({data['dropped']:,} dropped, {data['truncated']:,} truncated), "
        f"{data['validation_rows']:,} for validation"
    )
    yield f"  {data['measured']} lengths in tokens: {_words(data['tokens'])}"
    yield from ["  the first row, as the model reads it:", *(f"    | {line}" for line in text.split("\n"))]
    if trials := facts["reward_trial"]:
        has_own = not all(trial["is_made_up"] for trial in trials)
        yield from ["", f"The reward, tried on made-up responses{' and on yours' if has_own else ''}"]
        yield from _table([[t["section"], t["origin"], f"{t['response']!r:.50}", t["result"]] for t in trials])
