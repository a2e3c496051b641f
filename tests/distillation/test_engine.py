"""The divergences and their gradients equal those on whole logits, whatever the two models' layouts."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from megaflow.offline.convert.conversion import convert
from tests.distillation.support import TEACHER, dense, run_both
from tests.support.ranks import run_ranks
from tests.training.harness import Case, assert_tensors_match

OFFLOAD = dict(param_offload=True)


@pytest.mark.parametrize(
    ("mode", "case", "teachers_case"),
    [
        ("reverse_kl_exact", Case(tp=2), Case(pp=2)),
        ("forward_kl_exact", Case("qwen2", tp=2, megatron=OFFLOAD | dict(sequence_parallel=False)), Case(cp=2)),
        ("forward_kl_topk", Case(tp=2), Case(tp=4)),
        pytest.param("reverse_kl_exact", Case("qwen3_moe", pp=2, cp=2, ep=2), Case(tp=2, dp=2), marks=pytest.mark.slow),
        pytest.param("forward_kl_exact", Case(pp=2, vpp=2, dp=2), Case(), marks=pytest.mark.slow),
        pytest.param("forward_kl_topk", Case("mistral", cp=2, dp=2), Case(cp=2, pp=2), marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_divergence_and_its_gradient_equal_the_dense_ones(tiny, mode, case, teachers_case):
    student, teacher = tiny(case.family), tiny(**TEACHER)
    metrics, gradients = run_both(student, case, teacher, teachers_case, mode)
    loss, expected = dense(student, teacher, mode)
    assert loss > 0.1 and metrics["distillation/loss"] == pytest.approx(loss, abs=1e-5)
    assert_tensors_match(gradients, expected, 1e-5)
    if mode == "forward_kl_topk":
        assert 0 < metrics["distillation/student_mass"] < metrics["distillation/teacher_mass"] < 1
        assert 0 < metrics["distillation/overlap_ratio"] < 0.5


@pytest.mark.parametrize("mode", ["reverse_kl_exact", pytest.param("forward_kl_topk", marks=pytest.mark.slow)])
def test_a_teacher_that_is_the_student_gives_zero_also_from_a_checkpoint(tiny, tmp_path, mode):
    convert(str(tiny()), tmp_path / "teacher", "megatron")
    metrics, gradients = run_both(tiny(), Case(tp=2, pp=2), tmp_path / "teacher", Case(), mode, (0.7, 0.7))
    assert metrics["distillation/abs_loss"] < 1e-6
    if mode == "forward_kl_topk":
        assert metrics["distillation/overlap_ratio"] == pytest.approx(1)
    else:
        assert max(piece[-1].abs().max() for rank in gradients for piece in rank) < 1e-5


class LiveBytes(TorchDispatchMode):
    """The most bytes at one time in tensors that are as wide as the vocabulary."""

    def __init__(self, width):
        super().__init__()
        self.width, self.seen, self.peak = width, [], 0

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        result = operation(*arguments, **options or {})
        if isinstance(result, torch.Tensor) and result.shape[-1:] == (self.width,):
            storage = result.untyped_storage()
            self.seen.append((torch.multiprocessing.reductions.StorageWeakRef(storage), storage.nbytes()))
            self.seen = [(ref, size) for ref, size in self.seen if not ref.expired()]
            self.peak = max(self.peak, sum({ref.cdata: size for ref, size in self.seen}.values()))
        return result


def _peaks(vocab):
    from megaflow.engines.megatron.distributions import Distribution, exact_kl
    from megaflow.engines.megatron.logprobs import Vocabulary

    vocabulary = Vocabulary(0, vocab, torch.distributed.group.WORLD)
    peaks = []
    for tokens in 1024, 8192:
        student, teacher = (
            Distribution(torch.randn(tokens, width), torch.randn(vocab, width), torch.ones(tokens), vocabulary)
            for width in (8, 16)
        )
        student.hidden.requires_grad_()
        with LiveBytes(vocab) as live:
            exact_kl(student, teacher, is_reverse=True).sum().backward()
        peaks.append(live.peak)
    return peaks


def test_the_exact_kls_memory_does_not_grow_with_the_tokens():
    [(of_few, of_many)] = run_ranks(1, _peaks, 1000)
    one_chunk = 512 * 1000 * 4
    assert one_chunk < of_many == of_few < 3.5 * one_chunk
