"""SGLang's sampler on a GPU, with a fused path for batches that sample from the whole vocabulary."""

from typing import Any

import torch
from sglang.srt.environ import envs
from sglang.srt.layers import sampler
from torch import Tensor

from megaflow.engines.sglang.draw import MOST_TOKENS, draw, plain_draw
from megaflow.errors import RunError

_CHECKED_ROWS = 6
_TOLERANCE = 1e-4  # of a log-prob


def register_sampler() -> None:
    """Call this in a scheduler before it starts. The backends keep their own kernels for top-k and top-p."""
    for backend in "flashinfer", "pytorch":
        sampler.register_sampler_backend(backend, FusedSampler)


class FusedSampler(sampler.Sampler):
    def __init__(self) -> None:
        super().__init__()
        self._is_checked = False
        self._is_overruled = bool(
            self.rl_on_policy_target
            or sampler.SGLANG_RETURN_ORIGINAL_LOGPROB
            or sampler.SYNC_TOKEN_IDS_ACROSS_TP
            or envs.SGLANG_SANITIZE_NAN_LOGITS.get()
        )

    def forward(
        self,
        logits_output: Any,
        sampling_info: Any,
        return_logprob: bool,
        top_logprobs_nums: list[int] | None,
        token_ids_logprobs: list[list[int] | None] | None,
        positions: Tensor,
        **options: Any,
    ) -> Tensor:
        logits = logits_output.next_token_logits
        wants_more = options or any(top_logprobs_nums or ()) or any(token_ids_logprobs or ())
        if self._is_overruled or wants_more or not _is_plain(sampling_info) or not _suits_the_kernels(logits):
            arguments = return_logprob, top_logprobs_nums, token_ids_logprobs, positions
            return super().forward(logits_output, sampling_info, *arguments, **options)
        if not self._is_checked:  # in the replica's warm-up
            check_draw(logits)
            self._is_checked = True
        seeds = sampling_info.sampling_seed
        if seeds is None:  # TP ranks draw the same, since SGLang seeds their generators alike
            seeds = torch.randint(2**63 - 1, (len(logits),), device=logits.device)
        tokens, log_probs = draw(logits, sampling_info.temperatures.view(-1), seeds, positions)
        if return_logprob:
            logits_output.next_token_logprobs = log_probs
        return tokens


def check_draw(like: Tensor) -> None:
    """Raise unless the kernels that are compiled for such logits agree with their plain twin on the CPU."""
    random = torch.Generator().manual_seed(0)
    with torch.device("cpu"):
        padded = 3 * torch.randn(_CHECKED_ROWS, max(like.stride(0), like.shape[1]), generator=random).to(like.dtype)
        temperatures = torch.linspace(0.5, 2, _CHECKED_ROWS, dtype=torch.float32)
        seeds = torch.randint(2**63 - 1, (_CHECKED_ROWS,), generator=random)
        rows = temperatures, seeds, torch.arange(_CHECKED_ROWS)
        plain_tokens, plain_log_probs = plain_draw(padded[:, : like.shape[1]], *rows)
    tokens, log_probs = draw(padded.to(like.device)[:, : like.shape[1]], *(each.to(like.device) for each in rows))
    error = (log_probs.cpu() - plain_log_probs).abs().max()
    if not (torch.equal(tokens.cpu(), plain_tokens) and error <= _TOLERANCE):
        raise RunError(
            f"the sampling kernel on {torch.cuda.get_device_name(like.device)} draws other tokens or log-probs than "
            "the same on the CPU. Check the card, its driver, and that torch and triton are the versions that "
            "megaflow asks for"
        )


def _is_plain(info: Any) -> bool:
    """Say whether each row of a batch is drawn from the softmax of its logits, at its temperature."""
    is_cut = info.is_all_greedy or info.need_top_k_sampling or info.need_top_p_sampling or info.need_min_p_sampling
    has_extras = info.has_custom_logit_processor or info.grammars or info.sampling_mask_batch_indices is not None
    return not (is_cut or has_extras)


def _suits_the_kernels(logits: Tensor) -> bool:
    return len(logits) > 0 and logits.stride(1) == 1 and logits.shape[1] <= MOST_TOKENS
