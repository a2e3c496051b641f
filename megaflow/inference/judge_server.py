"""The judge as a served model, with its endpoint in a thread of the driver."""

import asyncio
import math
import secrets
import threading
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from aiohttp import web

from megaflow.agents.endpoint.server import Endpoint, ServedModel
from megaflow.agents.replies import ReplyReader
from megaflow.agents.requests import ChatRequest, checked_limits
from megaflow.agents.task import ChatReply
from megaflow.config.secrets import learn_secrets
from megaflow.errors import RunError, UserError
from megaflow.futures import RunningLoop
from megaflow.inference.generator import Generator
from megaflow.models.chat.conversation import Conversation
from megaflow.models.chat.renderer import Renderer
from megaflow.sampling.messages import Request, Response, Sampling, seed_of
from megaflow.sampling.settings import EngineSettings

# What the replicas cannot do, with the values that ask for nothing.
_LACKING = {"frequency_penalty": 0, "presence_penalty": 0, "repetition_penalty": 1, "min_p": 0, "n": 1}
_CONSTRAINTS = ("json_schema", "regex", "ebnf", "return_logprob")


class JudgeServer(ServedModel):
    """It answers only while it is open, which is while the replicas have their devices."""

    name = "judge"

    def __init__(self, generator: Generator, renderer: Renderer, settings: EngineSettings, host: str) -> None:
        self._generator = generator
        self._renderer = renderer
        self._reader = ReplyReader(renderer, settings.stop_tokens, None)
        self._settings = settings
        self._is_open = True
        self._is_stopped = False
        self._stopping = threading.Lock()  # a pool may still move the judge while the run closes
        self._sampling: set[asyncio.Future[Response]] = set()
        self.refusals: list[str] = []  # the first of each kind
        key = secrets.token_hex(24)
        learn_secrets({"judge_api_key": key})
        self._endpoint = Endpoint(log=self.refusals.append)
        self._endpoint.served[key] = self
        self._loop = RunningLoop("judge")
        self.address = f"{self._loop.run_until_complete(self._endpoint.start(host))}/{key}"

    def set_open(self, is_open: bool) -> None:
        """Closing ends the requests that are left, such as those of a call that has timed out."""

        async def change() -> None:
            self._is_open = is_open
            left = [] if is_open else list(self._sampling)
            for sampling in left:
                sampling.cancel()
            await asyncio.gather(*left, return_exceptions=True)

        with self._stopping:
            if not self._is_stopped:
                self._loop.run_until_complete(change())

    def stop(self) -> None:
        with self._stopping:
            self._is_stopped = True
            self._loop.run_until_complete(self._endpoint.stop())
            self._loop.stop()

    async def prepare(self, asked: ChatRequest, request: web.Request) -> ChatRequest:
        if asked.tools:
            raise UserError("the judge takes no tools")
        return await asyncio.to_thread(asked.for_template, self._renderer)

    async def reply(self, asked: ChatRequest, body: dict[str, Any]) -> ChatReply:
        # A response that spells a control token must not be able to end the question and write the verdict.
        messages = self._unarmed(asked.messages)
        passage = self._renderer.prompt(Conversation(messages, (), asked.template_variables, set()))
        (prompt,) = self._renderer.encoder.prompt_ids([passage])
        response = await self._sample(prompt, asked.stop, asked.max_tokens, body)
        reasoning, answer = self._reader.reasoning_and_answer(np.array(prompt), response.tokens.tolist())
        text = _before_stop(answer, asked.stop)
        return ChatReply(
            number=0,
            text=text,
            reasoning=reasoning,
            calls=[],
            stop=None,
            message={"role": "assistant", "content": text} | ({"reasoning_content": reasoning} if reasoning else {}),
            finish_reason="length" if response.is_truncated else "stop",
            prompt_tokens=len(prompt),
            completion_tokens=len(response.tokens),
        )

    async def generate(self, body: dict[str, Any]) -> dict[str, Any]:
        options = body.get("sampling_params") or {}
        prompt = body.get("input_ids")
        if isinstance(body.get("text"), str):
            (prompt,) = self._renderer.encoder.prompt_ids([self._renderer.plain_prompt(body["text"])])
        vocab = self._settings.model.spec.vocab
        if not isinstance(prompt, list) or not all(type(token) is int and 0 <= token < vocab for token in prompt):
            raise UserError("/generate takes one prompt, as `text` or as the judge's `input_ids`")
        if not isinstance(options, dict) or any((options | body).get(name) for name in _CONSTRAINTS):
            raise UserError(f"sampling_params should be an object, and the judge has none of {', '.join(_CONSTRAINTS)}")
        stops, max_tokens = checked_limits(options.get("stop"), options.get("max_new_tokens"))
        response = await self._sample(prompt, stops, max_tokens, options)
        tokenizer = self._renderer.encoder.tokenizer
        text = _before_stop(tokenizer.decode(response.tokens.tolist(), skip_special_tokens=True), stops)
        facts = {
            "finish_reason": {"type": "length" if response.is_truncated else "stop"},
            "prompt_tokens": len(prompt),
            "completion_tokens": len(response.tokens),
        }
        return {"text": text, "output_ids": response.tokens.tolist(), "meta_info": facts}

    async def _sample(
        self, prompt: list[int], stops: list[str], max_tokens: int | None, options: dict[str, Any]
    ) -> Response:
        room = self._settings.max_length - len(prompt)
        if not prompt or room < 1:
            raise UserError(
                f"the prompt has {len(prompt)} tokens, and the judge's context has {self._settings.max_length} "
                "(judge.max_model_len)"
            )
        if not self._is_open:
            raise RunError("the judge shares its devices, and answers only while responses are being scored")
        sampling = _sampling_of(options, min(max_tokens or room, room))
        sampling = replace(sampling, stop=tuple(stops), top_k=min(sampling.top_k, self._settings.model.spec.vocab))
        seed = seed_of(self._settings.seed, options.get("seed"), prompt)
        (future,) = self._generator.submit([[Request(np.array(prompt, np.int32), sampling, seed)]])
        awaited = asyncio.wrap_future(future)
        self._sampling.add(awaited)
        awaited.add_done_callback(self._sampling.discard)
        return await awaited

    def _unarmed(self, value: Any) -> Any:
        """Return a message, or a part of one, in which no text becomes a control token."""
        if isinstance(value, Mapping):
            return {self._unarmed(name): self._unarmed(item) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._unarmed(item) for item in value]
        return self._renderer.unarmed(value) if isinstance(value, str) else value


def _before_stop(text: str, stops: list[str]) -> str:
    return text[: min((text.index(stop) for stop in stops if stop in text), default=None)]


def _sampling_of(options: dict[str, Any], max_tokens: int) -> Sampling:
    for name, harmless in _LACKING.items():
        if options.get(name) not in (None, harmless):
            raise UserError(f"{name}={options[name]!r:.40} is not supported by the judge")

    def number(name: str, default: float, least: float, most: float) -> float:
        value = default if options.get(name) is None else options[name]
        if type(value) not in (int, float) or not least <= value <= most or not math.isfinite(value):
            raise UserError(f"{name} should be a number from {least:g} to {most:g}, not {value!r:.40}")
        return value

    top_k = int(number("top_k", -1, -1, math.inf))
    return Sampling(
        max_tokens, number("temperature", 1, 0, 100), number("top_p", 1, 1e-6, 1), top_k, is_for_training=False
    )
