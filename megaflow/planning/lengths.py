"""The rows that a plan expects in a step. It cannot know how long responses will be, so it is told, or it assumes."""

from typing import NamedTuple

import numpy as np

from megaflow.errors import UserError
from megaflow.models.flops import Work
from megaflow.preflight.review import Review

_BISECTIONS = 50
_MOST_POSITIONS = 8192


class Lengths(NamedTuple):
    """A step's prompts and responses, in tokens. An example counts as a response without a prompt."""

    prompt: float  # the mean
    response: float  # the mean
    responses_a_prompt: int
    positions: np.ndarray  # in a response, evenly spaced up to its limit
    still_running: np.ndarray  # the share of responses that reach each of them
    spacing: float  # of the positions

    @classmethod
    def of(cls, review: Review, mean_response: float | None = None) -> "Lengths":
        """Take from the data what it can tell. What is neither there nor given is half of its limit."""
        assert review.flow
        config = review.config
        data = config.data
        rows = review.inputs.train.lengths if review.inputs else None
        if review.flow.data == "prompts":
            prompt = data.max_prompt_length / 2 if rows is None else float(np.mean(rows))
            limit = data.max_response_length
            assumed = limit / 2
            responses = config.rollout.n
        else:
            prompt = 0
            limit = data.max_length if rows is None else max(rows)
            assumed = limit / 2 if rows is None else float(np.mean(rows))
            responses = 2 if review.flow.data == "pairs" else 1
        if mean_response is not None and not 1 <= mean_response <= limit:
            raise UserError(f"--mean-response-length={mean_response:g} should be from 1 to the longest, {limit}")
        mean = mean_response or max(assumed, 1)
        positions, spacing = np.linspace(0, limit, min(limit, _MOST_POSITIONS), endpoint=False, retstep=True)
        return cls(prompt, mean, responses, positions, _geometric(len(positions), mean / spacing), float(spacing))

    @property
    def context(self) -> float:
        """Return the tokens that a response's token attends to, on average. Long responses count for more."""
        return self.prompt + float(np.average(self.positions, weights=self.still_running))

    def work(self, prompts: float, shares_prompts: bool) -> Work:
        """Return the size of a pass over so many prompts and their responses."""
        responses = prompts * self.responses_a_prompt
        computed_prompts = prompts if shares_prompts else responses
        trained = responses * self.response
        attended = computed_prompts * self.prompt**2 / 2 + trained * self.context
        return Work(computed_prompts * self.prompt + trained, attended, trained)


def _geometric(limit: int, mean: float) -> np.ndarray:
    """Return the share of responses that reach each position, if each token is as likely as any other to end one."""
    positions = np.arange(limit)
    low, high = 0.0, 1.0
    for _ in range(_BISECTIONS):
        goes_on = (low + high) / 2
        still_running = goes_on**positions
        if still_running.sum() < mean:
            low = goes_on
        else:
            high = goes_on
    return still_running
