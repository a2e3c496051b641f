"""What a scheduler needs so that its weights can change under requests in flight. It runs inside each scheduler."""

from typing import Any

from megaflow.internals.sglang import is_paused


def sleep_while_paused() -> None:
    """Make a paused scheduler wait for its next message. It would otherwise spin, on a core that the trainer needs."""
    from sglang.srt.managers.scheduler import Scheduler

    ingest_requests = Scheduler.ingest_requests

    def after_sleeping(scheduler: Any, *arguments: Any, **options: Any) -> Any:
        if is_paused(scheduler):
            scheduler.maybe_sleep_on_idle()
        return ingest_requests(scheduler, *arguments, **options)

    Scheduler.ingest_requests = after_sleeping


def keep_versions_apart() -> None:
    """Let running requests keep their cache through a sync, while no other request can use it."""
    from sglang.srt.managers.schedule_batch import Req
    from sglang.srt.managers.scheduler import Scheduler
    from sglang.srt.runtime_context import get_serving
    from sglang.srt.utils.weight_versions import WeightVersionEvent

    init_next_round_input = Req.init_next_round_input
    record_weight_version_change = Scheduler.record_weight_version_change

    def with_salt(request: Any, tree_cache: Any = None, *arguments: Any, **options: Any) -> None:
        # It is salted when it looks for its prefix, since it may have been waiting from before the sync.
        if tree_cache is not None:
            request.cache_salt = get_serving().weight_version
        init_next_round_input(request, tree_cache, *arguments, **options)

    def with_pending_tokens(scheduler: Any, new_version: str | None) -> None:
        old_version = get_serving().weight_version
        record_weight_version_change(scheduler, new_version)
        # The overlapping scheduler has sampled one token more than it has recorded, and would call that one new.
        for batch, _ in getattr(scheduler, "result_queue", ()):
            for request in batch.reqs:
                request.weight_version_events.append(WeightVersionEvent(old_version, len(request.output_ids) + 1))

    Req.init_next_round_input = with_salt
    Scheduler.record_weight_version_change = with_pending_tokens
