"""What a replica is asked for, and what it answers. Tokens are arrays, since millions of them are pickled."""

import hashlib
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

MOST_LOSSES = 2  # of processes under one request or episode, which after that is more likely their cause
LEAST_TEMPERATURE = 0.01  # in training, where the logits are divided by it


@dataclass(frozen=True)
class Sampling:
    """Temperature 0 is greedy."""

    max_tokens: int
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = -1
    stop: tuple[str, ...] = ()  # a response ends with the token that completes one of these
    stop_tokens: tuple[int, ...] = ()  # besides the model's own
    is_for_training: bool = True  # if not, the responses come without their experts, even under routing replay


class Request(NamedTuple):
    prompt: np.ndarray
    sampling: Sampling
    seed: int
    scored_tokens: int = 0  # if any, nothing is sampled, and the response is that many of the prompt's last tokens
    known_routes: int = 0  # the prompt's first tokens whose routes the caller has already
    episode: int | None = None  # a number that the turns of one episode share


class Response(NamedTuple):
    tokens: np.ndarray
    log_probs: np.ndarray  # of each token, as it was sampled
    is_truncated: bool
    cached_tokens: int  # of the prompt, which were not computed again
    weights_version: int  # of its first token
    later_versions: tuple[tuple[int, int], ...] = ()  # for each sync in mid-response: the next token, and its version
    routes: np.ndarray | None = None  # under routing replay: of the tokens that were read, after the known ones

    def token_versions(self) -> np.ndarray:
        versions = np.broadcast_to(np.int32(self.weights_version), len(self.tokens))  # which takes no memory
        if self.later_versions:
            versions = versions.copy()
        for first_token, version in self.later_versions:
            versions[first_token:] = version
        return versions


class Probe(NamedTuple):
    """A few sequences that one DP group has sampled, with their responses' log-probs on each of SGLang's paths."""

    dp_group: int
    prompts: np.ndarray  # a row for each sequence
    responses: np.ndarray
    log_probs: dict[str, np.ndarray]  # by the path's name. The plainest path is the last


def seed_of(*parts: object) -> int:
    """Return a seed of 63 bits that depends on the parts alone."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1
