"""How a real SGLang replica starts on a GPU."""

import re

import pytest

from tests.emulated.launcher import on_null_gpu
from tests.emulated.support import uuid

_START = """
import os, sys, torch
from megaflow.cluster.shell import Place
from megaflow.config.schema.rollout import RolloutConfig
from megaflow.inference.worker import RolloutWorker
from megaflow.sampling.settings import EngineSettings
from megaflow.models.hub import Model

os.dup2(1, 2)
arguments = {"max_total_tokens": 2048, "cuda_graph_max_bs_prefill": 16, "log_level": "info", "log_requests": True}
config = RolloutConfig(top_p=0.9, deterministic=True, engine_kwargs={"sglang": arguments})
settings = EngineSettings(Model.find(sys.argv[1]), config, torch.bfloat16, "cuda", 16, 260, (2,), seed=0)
worker = RolloutWorker(Place(0, 0, 0, 1, "cuda", "127.0.0.1", 1))
worker.start(settings, [worker.open_rendezvous([0])])
worker.warm_up()
print("visible:", os.environ["CUDA_VISIBLE_DEVICES"], flush=True)
worker.stop()
"""


@pytest.mark.slow
def test_a_replica_starts_without_megatron_or_a_toolkit_and_with_all_its_graphs(tiny, tmp_path):
    model = tiny("qwen3", hidden_size=256, head_dim=64, num_hidden_layers=1)
    log = on_null_gpu(
        *("python", "-c", _START, model),
        CUDA_VISIBLE_DEVICES=uuid(3),
        CUDA_HOME=str(tmp_path / "absent"),
        SGLANG_CACHE_DIR=str(tmp_path / "kernels"),
        PYTHONPROFILEIMPORTTIME="1",
        GLOO_SOCKET_IFNAME="lo",
    )
    imported = re.findall(r"^import time:.*\| +(\S+)$", log, re.MULTILINE)
    assert imported.count("sglang.srt.managers.scheduler") == 3  # the worker, its scheduler and its detokenizer
    assert not [name for name in imported if name.startswith("megatron.core.")]
    assert f"compiling with nvcc 13.0.88 in {tmp_path / 'kernels'}" in log
    assert "Disable DeepGEMM in batch invariant ops" in log
    assert "Capturing batches (bs=260" in log  # SGLang's own limit for this card is 256
    assert "num_tokens=[4, 8, 16]" in log  # without SGLang's 12
    assert "'top_p': 0.9" in log
    assert "visible: 3\n" in log


_HEAD = """
import torch
from sglang.srt import batch_invariant_ops
from megaflow.engines.sglang.cuda import keep_head_batch_invariant

batch_invariant_ops.matmul_persistent = lambda left, right, out_dtype: torch.full((2, 8), 7, dtype=out_dtype).cuda()
keep_head_batch_invariant()
hidden, weight = (torch.ones(rows, 16, dtype=torch.bfloat16).cuda() for rows in (2, 8))
logits = torch.zeros(2, 8).cuda()
torch.mm(hidden, weight.T, out_dtype=torch.float32, out=logits)
print(logits.cpu().unique().tolist())
"""


def test_in_deterministic_mode_the_fp32_head_goes_to_sglangs_invariant_product():
    assert on_null_gpu("python", "-c", _HEAD).splitlines()[-1] == "[7.0]"
