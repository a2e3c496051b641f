"""What a language head gives for each trained token, beside or in the place of its log-prob and its entropy."""

from typing import Literal, NamedTuple

# The columns that a student's head reads of its teachers, for each response token.
TEACHER_TOP_IDS = "teacher_top_ids"
TEACHER_HIDDEN_STATES = "teacher_hidden_states"
TEACHER_INDEX = "teacher_index"

_USUAL = "log_probs", "entropy"
_OUTPUTS = {
    "usual": _USUAL,
    "squares": (*_USUAL, "sum_pi_squared"),
    "hidden_states": ("hidden_states",),
    "top_k": ("top_ids", "top_log_probs"),
    "at_teachers_top": (*_USUAL, "top_log_probs", "top_overlap"),
    "forward_kl": (*_USUAL, "exact_kl"),
    "reverse_kl": (*_USUAL, "exact_kl"),
}


class Readout(NamedTuple):
    """`hidden_states` and `top_k` are a teacher's. The last three kinds are a student's."""

    kind: Literal["usual", "squares", "hidden_states", "top_k", "at_teachers_top", "forward_kl", "reverse_kl"] = "usual"
    top_k: int = 0
    student_vocab: int = 0  # a teacher's further tokens are no part of its top k
    teacher_temperature: float = 1.0

    @property
    def is_exact_kl(self) -> bool:
        return self.kind in ("forward_kl", "reverse_kl")

    @property
    def inputs(self) -> tuple[str, ...]:
        if self.is_exact_kl:
            return TEACHER_HIDDEN_STATES, TEACHER_INDEX
        return (TEACHER_TOP_IDS,) if self.kind == "at_teachers_top" else ()

    @property
    def outputs(self) -> tuple[str, ...]:
        return _OUTPUTS[self.kind]


USUAL_READOUT = Readout()
