"""A compact template with Hermes calls, and episodes whose replies are written beforehand."""

import asyncio
import json
import sys
from contextlib import contextmanager
from textwrap import dedent, indent
from typing import ClassVar

import numpy as np
import torch

from megaflow import episode as episodes
from megaflow.agents.chat import Chat
from megaflow.agents.files import AgentFiles
from megaflow.agents.loops import AgentSetup
from megaflow.agents.messages import Assignment
from megaflow.agents.recorder import EpisodeLimits, Recorder
from megaflow.agents.replies import ReplyReader
from megaflow.agents.requests import ChatRequest
from megaflow.agents.runner import EpisodeRunner
from megaflow.agents.task import AgentTask
from megaflow.batch import Batch, Ragged
from megaflow.config.load import load_config
from megaflow.models.chat.renderer import Renderer
from megaflow.sampling.messages import Response, Sampling
from tests.support.chat import byte_tokenizer, said, tool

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
        self.episode = Recorder(self.script, Sampling(budget), 7, limits or EpisodeLimits(10_000))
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
        self.runner = EpisodeRunner(
            setup, lambda assignment, request: self.scripts[assignment.number](request), "127.0.0.1", 1
        )
        self.open.append(self)

    def close(self):
        """A worker's process ends with its runner. Here their sockets would add up to more than `select` takes."""

        async def cancel_tasks():
            tasks = asyncio.all_tasks() - {asyncio.current_task()}
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

        self.runner.loop.run_until_complete(self.runner._endpoint.stop())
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


# It blocks its event loop while the test plays the harness, as an agent that waits for a process would.
WAITING_AGENT = """
    import queue

    GIVEN = queue.Queue()
    RESULTS = queue.Queue()

    async def agent(task, model):
        GIVEN.put({"base_url": model.base_url, "api_key": model.api_key})
        if isinstance(result := RESULTS.get(timeout=60), Exception):
            raise result
        return result
"""


@contextmanager
def episode(player, *replies):
    """Yields the clients' arguments. Afterwards the episode is `player.outcome`."""
    module = sys.modules["megaflow_agent_waits"]
    outcome = player.begin(*replies)
    try:
        yield module.GIVEN.get(timeout=60) | {"max_retries": 0}
        module.RESULTS.put(1.0)
    except Exception as error:
        module.RESULTS.put(error)
        raise
    finally:
        player.outcome = outcome.result(60)


FUNCTIONS = '''
    import sys, threading, time
    from verl.tools.function_tool import function_tool

    CALLS = []
    ALL_HERE = threading.Barrier(80, timeout=60)

    @function_tool
    def act(how: str):
        """Do something.

        Args:
            how: In what way.
        """
        CALLS.append(how)
        if how == "meet":
            ALL_HERE.wait()
        if how == "exit":
            sys.exit(3)
        if how == "hang":
            time.sleep(5)
        return {"long": "é" * 15 + "x" * 15, "dict": {"n": len(CALLS)}, "paid": ("ok", 0.5, {}), "meet": "met"}[how]
'''
CLASSES = """
    from verl.tools.base_tool import BaseTool
    from verl.tools.schemas import OpenAIFunctionToolSchema, ToolResponse
    from verl.utils.rollout_trace import rollout_trace_op

    class Check(BaseTool):
        def __init__(self, config: dict, tool_schema: OpenAIFunctionToolSchema):
            super().__init__(config, tool_schema)
            self.truths = {}

        async def create(self, instance_id=None, **kwargs):
            instance_id, response = await super().create()
            self.truths[instance_id] = kwargs["create_kwargs"]["truth"]
            return instance_id, response

        @rollout_trace_op
        async def execute(self, instance_id, parameters, **kwargs):
            fields = kwargs["agent_data"].extra_fields
            fields["tries"] = fields.get("tries", 0) + 1
            is_right = str(parameters["answer"]) == self.truths[instance_id]
            return ToolResponse(text=f"{is_right} {len(self.truths)}"), self.config["pay"] * is_right, {}

        async def release(self, instance_id, **kwargs):
            del self.truths[instance_id]
"""
TOOL_YAML = """
    tools:
      - class_name: my_checks.Check
        config: {type: native, pay: 2}
        tool_schema:
          type: function
          function:
            name: check
            description: Check an answer.
            parameters: {type: object, properties: {answer: {type: string}}, required: [answer]}
"""
DONE = f"Done.{END}"


def observations(episode):
    return [m["content"] for m in episode.record["extra_info"]["messages"][1:] if m["role"] != "assistant"]


GAP = "training/rollout_logprob_gap"
SCORE = "critic/score/mean"
NO_REWARD = "reward.custom_reward_function.path=null"
ROOM = "data.max_response_length=160", "actor.ppo_max_token_len_per_gpu=512", "trainer.total_training_steps=2"
TOOL = '''
    from verl.tools.function_tool import function_tool

    @function_tool
    def look(key: str):
        """Look.

        Args:
            key: A key.
        """
        return "7", 0.5
'''


def data(folder):
    rows = [{"prompt": [said("user", f"{n}?")], "reward_model": {"ground_truth": "7"}} for n in range(1, 5)]
    path = write(folder / "questions.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
    return f"data.train_files={path}", f"data.val_files={path}"


TOOLS = [{"type": "function", "function": tool()["function"] | {"description": "Tides."}}]
ASKING = [said("user", "When?")]
_JSON = '{"name": "tide", "arguments": {"port": "PORT"}}'
_XML = "<tool_call>\n<function=tide>\n<parameter=port>\nPORT\n</parameter>\n</function>\n</tool_call>"
_GLM = "<tool_call>tide\n<arg_key>port</arg_key>\n<arg_value>PORT</arg_value>\n</tool_call>"
_ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
# As each model writes them: its parser, a turn with a call, and its last turn.
REAL = {
    "qwen2_5.jinja": ("hermes", f"<tool_call>\n{_JSON}\n</tool_call><|im_end|>", "Noon.<|im_end|>"),
    "qwen3.jinja": (
        "hermes",
        f"<think>\nHm.\n</think>\n\n<tool_call>\n{_JSON}\n</tool_call><|im_end|>",
        "<think>\nHm.\n</think>\n\nNoon.<|im_end|>",
    ),
    "qwen3_5_think.jinja": ("qwen3_coder", f"Hm.\n</think>\n\n{_XML}<|im_end|>", "Hm.\n</think>\n\nNoon.<|im_end|>"),
    "glm4moe.jinja": ("glm", f"\n<think>Hm.</think>\n{_GLM}<|observation|>", "\n<think>Hm.</think>\nNoon.<|user|>"),
    "llama3_1.jinja": ("llama3", '{"name": "tide", "parameters": {"port": "PORT"}}<|eot_id|>', "Noon.<|eot_id|>"),
    "mistral_v2v3.jinja": ("mistral", f"[TOOL_CALLS] [{_JSON}]<|base|>", " Noon.<|base|>"),
    "gptoss.jinja": (
        "gpt-oss",
        _ANALYSIS + ' to=functions.tide<|channel|>commentary json<|message|>{"port": "PORT"}<|call|>',
        _ANALYSIS + "<|channel|>final<|message|>Noon.<|return|>",
    ),
}


def answer(reply, text):
    return [said("tool", text, name=call.name, tool_call_id=call.id) for call in reply.tool_calls]


def by_transformers(talk, messages, tools=TOOLS):
    def decoded(call):
        return call | {"function": call["function"] | {"arguments": json.loads(call["function"]["arguments"])}}

    spelled = [dict(message) for message in messages]
    for message in spelled:
        message |= {"tool_calls": list(map(decoded, message["tool_calls"]))} if "tool_calls" in message else {}
        message |= {"thinking": message["reasoning_content"]} if "reasoning_content" in message else {}
    return talk.tokenizer.apply_chat_template(spelled, tools=tools, add_generation_prompt=True, tokenize=False)


LOOP = """
from verl.experimental.agent_loop.agent_loop import AgentLoopBase, AgentLoopOutput, register
from verl.experimental.agent_loop.tool_parser import ToolParser

def output(prompt, response, mask=None, **fields):
    mask = [1] * len(response) if mask is None else mask
    return AgentLoopOutput(prompt_ids=prompt, response_ids=response, response_mask=mask, **{"metrics": {}} | fields)

@register("mine")
class Mine(AgentLoopBase):
    async def ask(self, ids):
        return (await self.server_manager.generate(request_id="r", prompt_ids=ids, sampling_params={})).token_ids

    async def run(self, sampling_params, **row):
        p = await self.apply_chat_template(row["raw_prompt"])
"""


def loop_key(tmp_path, body):
    return f"rollout.agent.agent_loop_config_path={write(tmp_path / 'loop.py', LOOP + indent(dedent(body), ' ' * 8))}"


def as_batch(*outcomes):
    """The rows as the driver gets them."""
    count = 1 + max(outcome.number for outcome in outcomes)
    columns = dict.fromkeys(("raw_prompt", "ground_truth", "extra_info"), [None] * count)
    asked = Batch(
        prompts=Ragged(torch.ones(count, dtype=torch.int32), [1] * count), seed=torch.arange(count), **columns
    )
    tasks = episodes.tasks_in(asked)
    played = [
        episodes.agent_episodes(tasks[each.number], each.rows, each.is_truncated, each.record) for each in outcomes
    ]
    return episodes.as_batch(asked, [part for parts in played for part in parts], has_agents=True)


def trained(player, outcome):
    """What each row trains, with its score."""
    batch = as_batch(outcome)
    rows = zip(batch["responses"].rows(), batch["response_mask"].rows(), batch["episode_record"], strict=True)
    return [(player.tokenizer.decode(ids[mask]), (record["verdict"] or {}).get("score")) for ids, mask, record in rows]


TRUTH = {"tools_kwargs": {"check": {"create_kwargs": {"truth": "57"}}}}


def tool_keys(tmp_path):
    write(tmp_path / "my_checks.py", CLASSES)
    functions, classes = write(tmp_path / "tools.py", FUNCTIONS), write(tmp_path / "tools.yaml", TOOL_YAML)
    return f"rollout.multi_turn.function_tool_path={functions}", f"rollout.multi_turn.tool_config_path={classes}"
