"""The check of a sampler when it starts: each of SGLang's paths has to give the same log-probs, at each position.

A fault spoils its position in nearly every sequence. Rounding, or a router that chooses another expert, spoils a token
here and there. So the gaps are judged by their medians over the sequences.
"""

from collections.abc import Callable, Iterator

import numpy as np

from megaflow.batch import Batch, Ragged
from megaflow.errors import RunError
from megaflow.sampling.messages import Probe

# In multiples of the limit, which is on a mean.
_AT_A_TYPICAL_TOKEN = 2 / 3  # rounding's median gap is about three quarters of its mean
_AT_ONE_POSITION = 2  # few tokens go into that median
_SHOWN_FAULTS = 6


def check_paths(
    role: str, by_replica: list[list[Probe]], limit: float, trainer: Callable[[Batch], Ragged] | None = None
) -> None:
    """Raise unless all paths agree with the log-probs that `trainer` gives, or without one with the plainest path."""
    probes = [(replica, probe) for replica, probes in enumerate(by_replica) for probe in probes]
    if trainer:
        log_probs = trainer(_as_rows([probe for _, probe in probes]))
        references = [("the trainer", each) for each in np.split(log_probs.padded().numpy(), len(probes))]
    else:
        references = [list(probe.log_probs.items())[-1] for _, probe in probes]

    has_dp_groups = any(probe.dp_group for _, probe in probes)
    faults = []
    for (replica, probe), (name, reference) in zip(probes, references, strict=True):
        place = f"replica {replica}, DP group {probe.dp_group}" if has_dp_groups else f"replica {replica}"
        faults += [f"  - {place}: {fault}" for fault in _faults(probe, name, reference, limit)]
    if len(faults) > _SHOWN_FAULTS:
        faults[_SHOWN_FAULTS:] = [f"  - and {len(faults) - _SHOWN_FAULTS} more"]
    if faults:
        raise RunError(
            "\n".join(
                [
                    f"the {role} would not sample from the model: SGLang's log-probs of the same tokens disagree.",
                    *faults,
                    f"Look at {role}.engine_kwargs, and at what the two sides make of the model's config.json. If only "
                    f"paths with graphs are named, try {role}.engine_kwargs.sglang.disable_cuda_graph=true. If the gap "
                    f"is expected, raise trainer.max_logprob_gap, which is {limit:g}.",
                ]
            )
        )


def _faults(probe: Probe, name: str, reference: np.ndarray, limit: float) -> Iterator[str]:
    for path, log_probs in probe.log_probs.items():
        gaps = np.nan_to_num(np.abs(log_probs - reference), nan=np.inf, posinf=np.inf)
        by_position = np.median(gaps, axis=0)
        worst = int(by_position.argmax())
        if np.median(gaps) > _AT_A_TYPICAL_TOKEN * limit:
            yield f"{path} differs from {name} by {np.median(gaps):.3g} at a typical token"
        elif by_position[worst] > _AT_ONE_POSITION * limit:
            yield f"{path} differs from {name} by {by_position[worst]:.3g} at token {worst + 1} of the responses"


def _as_rows(probes: list[Probe]) -> Batch:
    prompts = Ragged.of(np.vstack([probe.prompts for probe in probes]).tolist())
    responses = Ragged.of(np.vstack([probe.responses for probe in probes]).tolist())
    return Batch(prompts=prompts, responses=responses, response_mask=responses.like(responses.values >= 0))
