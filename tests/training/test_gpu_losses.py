"""Each policy loss, and each correction that is computed inside one, on a GPU beside the same on a CPU."""

from functools import partial

import pytest
import torch

from megaflow.algorithms.aggregation import Aggregation
from megaflow.algorithms.correction import with_current_correction
from megaflow.algorithms.losses import policy_loss
from megaflow.algorithms.surrogates import SURROGATES, gpg
from megaflow.config.schema.algorithm import CorrectionConfig
from megaflow.config.schema.roles import ActorConfig
from tests.training.harness import ragged_batch

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
ACTOR = ActorConfig(entropy_coeff=0.1, use_kl_loss=True)
COLUMNS = "log_probs", "old_log_probs", "ref_log_probs", "rollout_log_probs", "entropy"


def results_on(device, loss):
    """The loss, its metrics and its gradient. On a GPU, the host may not wait for any of them."""
    batch = ragged_batch(0)
    mask = batch["response_mask"]
    numbers = -torch.rand(len(COLUMNS), len(mask.values), generator=torch.Generator().manual_seed(0))
    batch = batch.join(**dict(zip(COLUMNS, map(mask.like, numbers), strict=True))).to(device)
    log_probs = batch["log_probs"].values.requires_grad_()
    torch.cuda.set_sync_debug_mode("error")
    try:
        value, metrics = loss(batch, aggregate=Aggregation.over(mask))
        (gradient,) = torch.autograd.grad(value, log_probs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return metrics | {"gradient": gradient}


def assert_same_on_both(loss):
    on_gpu = results_on("cuda", loss)
    assert on_gpu["gradient"].is_cuda
    torch.testing.assert_close(on_gpu, results_on("cpu", loss), check_device=False)
    return on_gpu


@pytest.mark.parametrize("name", SURROGATES)
def test_a_policy_loss(name):
    assert_same_on_both(partial(policy_loss, config=ACTOR, surrogate=SURROGATES[name]))


@pytest.mark.parametrize(
    ("level", "rule", "threshold"),
    [
        ("token", "token_k1", "0.7_1.5"),
        ("sequence", "seq_sum_k2", "0.5"),
        ("token", "seq_mean_k3", "0.08"),
        ("sequence", "seq_max_k2", "0.2"),
    ],
)
def test_weights_and_rejection_in_bypass_mode(level, rule, threshold):
    config = CorrectionConfig(bypass_mode=True, rollout_is=level, rollout_rs=rule, rollout_rs_threshold=threshold)
    reinforce = partial(policy_loss, config=ACTOR, surrogate=gpg, sampler_is_old_policy=True)
    results = assert_same_on_both(partial(with_current_correction, loss=reinforce, config=config, takes_weights=True))
    assert 0 < results["rollout_corr/rollout_rs_masked_fraction"] < 1
