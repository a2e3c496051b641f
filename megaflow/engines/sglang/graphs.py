"""Choose the sizes of prefill for which a replica captures CUDA graphs."""

from megaflow.engines.sglang.settings import EngineSettings


def prefill_sizes(offered: list[int], settings: EngineSettings) -> list[int]:
    """Return those of SGLang's sizes, in tokens, that are worth their time at start-up. A pass is padded to the next.

    No pass is larger than all of a replica's requests. Where they come as a step's batch, few passes are prefills, so
    powers of two are enough: SGLang pads a pass to at most twice its size.
    """
    most_tokens = settings.requests_at_once * settings.max_length
    sizes = [size for size in offered if size <= most_tokens] or offered[:1]
    if settings.samples_undisturbed:
        return [size for size in sizes if size.bit_count() == 1 or size == sizes[-1]]
    return sizes


def capture_fewer_graphs(settings: EngineSettings) -> None:
    """Call this before the engine starts. SGLang's sizes follow the card, and a user's own list is left as it is."""
    from sglang.srt.arg_groups import cuda_graph_hook

    offer = cuda_graph_hook.generate_prefill_cuda_graph_batch_sizes
    cuda_graph_hook.generate_prefill_cuda_graph_batch_sizes = lambda most: prefill_sizes(offer(most), settings)
