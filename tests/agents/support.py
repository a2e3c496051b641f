"""A compact template with Hermes calls, and episodes whose replies are written beforehand."""

import asyncio
import json
from textwrap import dedent
from typing import ClassVar

import numpy as np

from megaflow.agents.chat import Chat
from megaflow.agents.episode import Episode, EpisodeLimits
from megaflow.agents.files import AgentFiles
from megaflow.agents.loops import AgentSetup
from megaflow.agents.messages import Assignment
from megaflow.agents.replies import ReplyReader
from megaflow.agents.requests import ChatRequest
from megaflow.agents.runner import EpisodeRunner
from megaflow.agents.task import AgentTask
from megaflow.config.load import load_config
from megaflow.engines.sglang.messages import Response
from megaflow.engines.sglang.settings import Sampling
from megaflow.models.chat.renderer import Renderer
from tests.support.chat import byte_tokenizer

HERMES = (
    "{% if tools %}<|go|>tools\n{% for t in tools %}{{ t.function.name }}:{{ t.function.description }}:"
    "{{ t.function.parameters.properties|join(',') }};{% endfor %}<|stop|>\n{% endif %}"
    "{% for m in messages %}<|go|>{{ m.role }}\n{{ m.content }}{% for c in m.tool_calls %}"
    '<tool_call>{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments|tojson }}}</tool_call>'
    "{% endfor %}<|stop|>\n{% endfor %}{% if add_generation_prompt %}<|go|>assistant\n{% endif %}"
)
END = "<|stop|>"


def hermes(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def write(path, text):
    path.write_text(dedent(text))
    return path


class Script:
    """Answers requests with given texts, so that a test can choose what a model says. Whole runs use SGLang."""

    def __init__(self, tokenizer, replies, stop_tokens):
        self.tokenizer = tokenizer
        self.replies = iter(replies)
        self.stop_tokens = stop_tokens
        self.requests = []
        self.sampled = []

    async def __call__(self, request):
        self.requests.append(request)
        reply = next(self.replies)
        ids = reply if isinstance(reply, list) else self.tokenizer.encode(reply, add_special_tokens=False)
        ids = ids[: request.sampling.max_tokens]
        self.sampled.append(ids)
        log_probs = -len(self.requests) - np.arange(len(ids), dtype=np.float32) / 1000
        await asyncio.sleep(0)
        has_ended = ids[-1] in self.stop_tokens or self.tokenizer.decode(ids).endswith(request.sampling.stop)
        return Response(np.array(ids, np.int32), log_probs, not has_ended, 0, 0)

    @property
    def prompts(self):
        return [self.tokenizer.decode(request.prompt.tolist()) for request in self.requests]


class Talk:
    """One episode's chat, without a worker around it."""

    def __init__(self, template, replies, eos=END, keeps=False, budget=10_000, limits=None, merges=(), **options):
        self.tokenizer = byte_tokenizer(template, eos, merges)
        self.renderer = Renderer(self.tokenizer, {})
        self.script = Script(self.tokenizer, replies, self.renderer.endings.ids)
        self.episode = Episode(self.script, Sampling(budget), 7, limits or EpisodeLimits(10_000))
        reader = ReplyReader(self.renderer, self.renderer.endings.ids, None)
        self.chat = Chat(self.episode, self.renderer, reader, options, keeps)

    def ask(self, messages, tools=None, stop=None, max_tokens=None):
        return asyncio.run(self.chat.ask(ChatRequest.of(messages, tools, stop, max_tokens)))

    def trained(self):
        """Each trained stretch of the rows by its turn, as (the ids before it, its ids, its log-probs)."""
        found = {}
        for row in self.episode.rows():
            for turn in sorted(set(row.turns.tolist()) - {-1}):
                places = np.flatnonzero(row.turns == turn)
                assert turn not in found and (np.diff(places) == 1).all()
                before = [*row.prompt.tolist(), *row.response[: places[0]].tolist()]
                found[turn] = before, row.response[places].tolist(), row.log_probs[places].tolist()
        return [found[turn] for turn in range(len(found))]

    def assert_trains_what_was_sampled(self):
        trained = self.trained()
        assert [before for before, _, _ in trained] == [request.prompt.tolist() for request in self.script.requests]
        assert [ids for _, ids, _ in trained] == self.script.sampled
        assert [log_probs[0] for _, _, log_probs in trained] == [-1 - turn for turn in range(len(trained))]


class Player:
    """A worker's runner in this process, with the config's agents."""

    open: ClassVar[list["Player"]] = []

    def __init__(self, *overrides, template=HERMES, context=4000, eos=END):
        self.tokenizer = byte_tokenizer(template, eos)
        config = load_config(None, list(overrides))
        stop_tokens = Renderer(self.tokenizer, {}).endings.ids
        setup = AgentSetup(config, self.tokenizer, stop_tokens, len(self.tokenizer), context, AgentFiles())
        self.scripts = {}
        self._stop_tokens = stop_tokens
        self.runner = EpisodeRunner(setup, lambda number, request: self.scripts[number](request), "127.0.0.1", 1)
        self.open.append(self)

    def close(self):
        """A worker's process ends with its runner. Here their sockets would add up to more than `select` takes."""

        async def cancel_tasks():
            tasks = asyncio.all_tasks() - {asyncio.current_task()}
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

        self.runner.loop.run_until_complete(self.runner._endpoint.server.cleanup())
        for running in self.runner._users_loop, self.runner.loop:
            running.submit(cancel_tasks()).result(60)
            running.stop()
            running._loop.close()

    def begin(self, *replies, budget=3000, extra_info=None, **row):
        number = len(self.scripts)
        self.script = self.scripts[number] = Script(self.tokenizer, replies, self._stop_tokens)
        task = AgentTask([{"role": "user", "content": "Go."}], "57", extra_info or {}, "toy", row, seed=5)
        assignment = Assignment(number, task, np.array([9, 8], np.int32), Sampling(budget), number)
        return self.runner.loop.submit(self.runner.run(assignment))

    def play(self, *replies, **options):
        return self.begin(*replies, **options).result(120)
