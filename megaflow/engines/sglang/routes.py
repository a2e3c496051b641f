"""Get from SGLang the experts that each token went to when it was first computed."""

import base64
from typing import Any

import numpy as np
import torch

from megaflow.internals.sglang import after_collecting_routes
from megaflow.models.spec import ModelSpec
from megaflow.packing.routes import RouteFormat

_KEPT = "megaflow_routes"  # an attribute of a request that has been retracted


def prepare_scheduler_for_routes() -> None:
    """Call this in a scheduler's process before it starts."""
    from sglang.srt.mem_cache.pool_host.common import ALLOC_MEMORY_FUNCS

    # SGLang's own allocator registers the memory with CUDA.
    ALLOC_MEMORY_FUNCS["cpu"] = lambda shape, dtype, **_: torch.empty(shape, dtype=dtype)
    _keep_routes_through_retraction()


def _keep_routes_through_retraction() -> None:
    """Save a request's routes before it loses its cache, and put them back when it finishes.

    SGLang stores routes by their place in the cache. It would report those of the pass that computed the cache again,
    possibly with other weights, and that pass produced none of the earlier log-probs.
    """
    from sglang.srt.managers import schedule_batch
    from sglang.srt.state_capturer.routed_experts import get_global_experts_capturer

    release_req = schedule_batch.release_req

    def save_and_release(*, req: Any, req_to_token_pool: Any, **options: Any) -> Any:
        # A request that is still being prefilled, for the first time or again, has no new log-prob.
        kept = getattr(req, _KEPT, ())
        length = len(req.origin_input_ids) + len(req.output_ids)
        has_news = len(req.output_ids) and length - 1 - req.routed_experts_start_len > len(kept)
        if req.return_routed_experts and has_news and not req.finished():
            capturer = get_global_experts_capturer()
            routes = capturer.get_topk(req.kv.req_pool_idx, length, req_to_token_pool, req.routed_experts_start_len)
            setattr(req, _KEPT, _with_kept(req, routes))
        return release_req(req=req, req_to_token_pool=req_to_token_pool, **options)

    def restore(request: Any) -> None:
        if request.routed_experts is not None:
            request.routed_experts = _with_kept(request, request.routed_experts)

    schedule_batch.release_req = save_and_release
    after_collecting_routes(restore)


def _with_kept(request: Any, routes: torch.Tensor) -> torch.Tensor:
    kept = getattr(request, _KEPT, None)
    return routes if kept is None else torch.cat([kept, routes[len(kept) :]])


def read_routes(facts: dict[str, Any], spec: ModelSpec, tokens: int) -> np.ndarray:
    """Return the routes in SGLang's facts of a response, which have to be those of this many tokens."""
    form = RouteFormat.of(spec)
    ids = np.frombuffer(base64.b64decode(facts.get("routed_experts") or ""), np.int32)
    expected = tokens * spec.layers * form.per_token
    if len(ids) != expected:
        raise RuntimeError(f"routing replay needs {expected} expert ids of a response, and SGLang returned {len(ids)}")
    routes = np.sort(ids.reshape(tokens, spec.layers, form.per_token)[:, form.layers])
    # A kernel that does not report its choice leaves zeros.
    has_repeats = (routes[..., 1:] == routes[..., :-1]).any()
    if has_repeats or routes.min() < 0 or routes.max() >= form.experts:
        raise RuntimeError(
            f"routing replay needs {form.per_token} different experts for each token, and SGLang did not return them. "
            "Its MoE kernels for this model may not report their choice; actor.router_replay.mode=R2 does without"
        )
    return torch.from_numpy(routes).to(form.dtype).contiguous().numpy()
