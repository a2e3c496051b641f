"""Plain transformers with its routers watched or overruled. Nothing of megaflow."""

from contextlib import contextmanager
from unittest.mock import patch

import torch

from tests.support import oracle


@contextmanager
def routers(experts, forced=None):
    """Yields a list that fills with each layer's own choice. `forced` is [tokens, layers with experts, choices]."""
    topk = torch.topk
    own = []

    def choose(scores, *arguments, **options):
        result = topk(scores, *arguments, **options)
        if scores.shape[-1] != experts:  # a choice among groups of experts
            return result
        ids = result.indices.clone()
        if forced is not None and len(forced):
            ids[: len(forced)] = forced[:, len(own)]
        own.append(result.indices.sort().values)
        return scores.gather(-1, ids), ids

    with patch("torch.topk", choose):
        yield own


def experts_of(model):
    config = model.config.get_text_config()
    return getattr(config, "num_local_experts", None) or config.num_experts


def score_on(model, prompt, response, forced=None, temperature=1.0):
    """The log-probs and entropies on these routes, and what the routers would have chosen along the way."""
    with routers(experts_of(model), forced) as own:
        log_probs, entropy = oracle.score(model, prompt, response, temperature)
    return log_probs, entropy, torch.stack(own, 1)[:-1]


@torch.no_grad()
def free_routes(model, prompt, response):
    return score_on(model, prompt, response)[2]
