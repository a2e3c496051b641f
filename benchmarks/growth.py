"""How the driver's and the agents' CPU time grows with ten times the size: `.venv/bin/python benchmarks/growth.py`.

No engine runs. Replies are made up, so that only megaflow's own bookkeeping is timed.
"""

import asyncio
import gc
import statistics
import sys
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

import numpy as np
import torch
import transformers

from megaflow.agents.chat import AgentModel, Chat
from megaflow.agents.environment import play as play_environment
from megaflow.agents.recorder import EpisodeLimits, Recorder
from megaflow.agents.replies import ReplyReader
from megaflow.agents.runner import Ending, record_of
from megaflow.agents.task import AgentTask, EpisodeLimit
from megaflow.agents.tools.kinds import function_as_tool, function_tool
from megaflow.agents.tools.loop import run_tool_loop
from megaflow.algorithms.advantages import estimate_advantages
from megaflow.algorithms.kl import TokenRewards
from megaflow.batch import Batch, Ragged
from megaflow.config.schema.agent import MultiTurnConfig
from megaflow.config.schema.algorithm import AlgorithmConfig
from megaflow.data.order import EpochOrder
from megaflow.experience.streaming.window import StalenessWindow
from megaflow.models.chat.renderer import Renderer
from megaflow.packing.balance import PackLimits, pack
from megaflow.sampling.messages import Request, Response, Sampling

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OPENING = [{"role": "user", "content": "Read the files."}]
WORDS = "I will look at the next file now."
CALL = '<tool_call>{"name":"read_file","arguments":{"number":7}}</tool_call>'  # the template writes it with spaces
WITH_TOOLS = (
    "{% if tools %}<|im_start|>system\n{{ tools|tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}{% for c in m.tool_calls %}"
    "<tool_call>{{ c.function|tojson }}</tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
type Work = Callable[[], object]
type Agent = Callable[[int, AgentModel, Renderer], Awaitable[None]]


def sampled(lengths: list[int]) -> Batch:
    """Return groups of 8 responses of these lengths, with random tokens."""
    prompts = Ragged(torch.randint(1000, (len(lengths) // 8 * 256,), dtype=torch.int32), [256] * (len(lengths) // 8))
    responses = Ragged(torch.randint(1000, (sum(lengths),), dtype=torch.int32), lengths)
    mask = responses.like(torch.ones(sum(lengths), dtype=torch.bool))
    return (
        Batch(prompts=prompts).repeat(8).join(responses=responses, response_mask=mask, score=torch.rand(len(lengths)))
    )


def packing(rows: int) -> Work:
    batch = sampled(torch.randint(2000, 12000, (rows,)).tolist())
    return partial(pack, batch, PackLimits(16384, pair_cost=1e-4))


def window(batch_size: int) -> Work:
    """Groups finish one at a time and out of order, and the step looks for its batch after each."""

    def run() -> None:
        groups = StalenessWindow[int](batch_size, total_steps=99, next_step=1, drops_slow_groups=False)
        order = np.random.default_rng(0).permutation(5 * batch_size).tolist()
        for group in range(5 * batch_size):
            assert groups.has_room(1 + group // batch_size)
            groups.admit(group, 1 + group // batch_size)
        for group in order:
            groups.finish(group, 0)
            while batch := groups.next_batch():
                groups.take(batch)

    return run


def advantages(rows: int) -> Work:
    batch = sampled(torch.randint(100, 4000, (rows,)).tolist())
    config = AlgorithmConfig("grpo")
    return lambda: estimate_advantages(batch.join(TokenRewards(config)(batch)[0]), config)


def epoch(rows: int) -> Work:
    sampler = EpochOrder(rows, batch_size=64, seed=0, shuffle=True)
    return lambda: [sampler.draw() for _ in range(sampler.batches_per_epoch)]


async def chatting(calls: int, model: AgentModel, renderer: Renderer, branches: bool = False) -> None:
    messages = list(OPENING)
    for call in range(calls):
        shown = {"role": "user", "content": read_file(call)}
        answer = await model.chat(messages)
        if branches and call:  # the next call replaces the last message
            messages[-1] = shown
        else:
            messages += [answer.message, shown]


async def using_tools(calls: int, model: AgentModel, renderer: Renderer) -> None:
    keys = MultiTurnConfig(max_assistant_turns=calls)
    task = AgentTask(list(OPENING), "", {}, "", {}, seed=0)
    with suppress(EpisodeLimit):
        await run_tool_loop(keys, {"read_file": function_as_tool(function_tool(read_file))}, task, model)
    assert len(model.episode.remarks.tool_runs) == calls - 1


async def playing(calls: int, model: AgentModel, renderer: Renderer) -> None:
    class Files:
        def reset(self) -> None:
            self.read = 0

        def step(self, action: str) -> tuple[str, float, bool]:
            self.read += 1
            return read_file(self.read), 1.0, self.read == calls

    await play_environment(Files, renderer, None, AgentTask(list(OPENING), "", {}, "", {}, seed=0), model)


def read_file(number: int) -> str:
    """Read a file.

    Args:
        number: Which one.
    """
    return f"File {number} has {number * 7} lines. " * 5


def episode(agent: Agent, calls: int, written: str = WORDS, template: str | None = None) -> Work:
    """The model says the same at every turn."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokenizer.chat_template = template or tokenizer.chat_template
    renderer = Renderer(tokenizer, {})
    reader = ReplyReader(renderer, renderer.endings.ids, None)
    reply = np.array([*tokenizer.encode(written), tokenizer.eos_token_id], np.int32)

    async def generate(request: Request) -> Response:
        return Response(reply, np.zeros(len(reply), np.float32), False, 0, 0)

    async def play() -> None:
        record = Recorder(generate, Sampling(10**7), 0, EpisodeLimits(10**7))
        chat = Chat(record, renderer, reader, {}, False)
        await agent(calls, AgentModel(record, chat, "", ""), renderer)
        await record.close()
        assert len(record.calls) == calls
        record_of(record, chat.messages, Ending(), reader, tokenizer)

    return lambda: asyncio.run(play())


CASES: dict[str, tuple[Callable[[int], Work], int]] = {
    "packing long rows": (packing, 800),
    "the asynchronous window": (window, 200),
    "an episode's branches": (partial(episode, partial(chatting, branches=True)), 100),
    "an episode's turns": (partial(episode, chatting), 50),
    "an episode's tool calls": (partial(episode, using_tools, written=CALL, template=WITH_TOOLS), 50),
    "an episode's steps in an environment": (partial(episode, playing), 50),
    "GRPO's advantages": (advantages, 800),
    "an epoch's order of rows": (epoch, 100_000),
}


def cpu_seconds(small: Work, large: Work) -> list[float]:
    """Return the median time of each. The machine's speed drifts, so they take turns, and for about equally long."""

    def timed(work: Work, repeats: int) -> float:
        began = time.process_time()
        for _ in range(repeats):
            work()
        return (time.process_time() - began) / repeats

    rounds = [(timed(small, 10), timed(large, 1)) for _ in range(3)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def main() -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    gc.freeze()  # as the driver does after its imports
    for name, (make, size) in CASES.items():
        if all(word in name for word in sys.argv[1:]):
            small, large = cpu_seconds(make(size), make(10 * size))
            print(f"{name}: {small:.3f} s at {size}, {large:.3f} s at {10 * size}: {large / small:.0f} times")


if __name__ == "__main__":
    main()
