"""Stop strings, inside each scheduler. SGLang's own need its tokenizer, which megaflow leaves unloaded."""

from typing import Any

STOP_PARAMETER = "megaflow_stop"  # among a request's `custom_params`
_TOKENS_OF_CONTEXT = 2  # some tokenizers drop the space with which a text begins


def stop_at_strings(tokenizer: Any) -> None:
    """Make a request end with the token that completes one of its stop strings, which is kept whole."""
    from sglang.srt.managers.schedule_batch import FINISH_LENGTH, FINISH_MATCHED_TOKEN, Req

    update_finish_state = Req.update_finish_state

    def with_stop_strings(request: Any, new_accepted_len: int = 1) -> None:
        was_finished = request.finished()
        update_finish_state(request, new_accepted_len)
        stops = (request.sampling_params.custom_params or {}).get(STOP_PARAMETER)
        if not stops or was_finished or not isinstance(request.finished_reason, FINISH_LENGTH | None):
            return
        tokens = request.output_ids_through_stop
        window = max(len(stop.encode()) for stop in stops) + _TOKENS_OF_CONTEXT
        for end in range(len(request.output_ids) - new_accepted_len + 1, len(tokens) + 1):
            tail = list(tokens[max(end - window, 0) : end])
            text = tokenizer.decode(tail, skip_special_tokens=False, clean_up_tokenization_spaces=False)
            if any(stop in text for stop in stops):
                request.finished_reason = FINISH_MATCHED_TOKEN(matched=tail[-1])
                request.finished_len = end
                return

    Req.update_finish_state = with_stop_strings
