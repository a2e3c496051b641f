"""Compiling is announced and kept. Where the null GPU only counts, Triton really compiles for an H100."""

import json
import re
import signal
import subprocess
import sys

import pytest

from tests.cluster.processes import Marked
from tests.emulated.launcher import LAUNCHER, on_null_gpu
from tests.emulated.support import downloaded_extra
from tests.planning.support import SHAPES
from tests.support.runs import tiny_overrides

TUNED_KERNEL = """
import os

from megaflow.cluster.shell import Place
from megaflow.cluster.role import MeetingWorker

os.dup2(1, 2)
MeetingWorker(Place(0, 0, 0, 1, "cuda", "127.0.0.1", 1))

import torch
import triton
import triton.language as tl


def time_once(call, quantiles):
    call()
    return [1.0] * len(quantiles)


@triton.jit
def plain(values, SIZE: tl.constexpr):
    tl.store(values + tl.arange(0, SIZE), 1.0)


@triton.autotune([triton.Config({"SIZE": 32}), triton.Config({"SIZE": 64})], key=["length"], do_bench=time_once)
@triton.jit
def tuned(values, length, SIZE: tl.constexpr):
    tl.store(values + tl.arange(0, SIZE), 2.0)


@triton.jit
def broken(values):
    tl.store(values + tl.arange(0, 3), 3.0)


values = torch.empty(64, device="cuda")
plain[(1,)](values, 64)
tuned[(1,)](values, 64)
if "WITH_BROKEN" in os.environ:
    try:
        broken[(1,)](values)
    except triton.CompilationError:
        pass
"""


def announcements(output):
    return re.findall(r"^\[megaflow, thread \d+\] (compiling .*|done)", output, re.MULTILINE)


@pytest.mark.slow
def test_a_worker_announces_each_compile_and_the_next_one_repeats_none(tmp_path):
    (tmp_path / "kernels.py").write_text(TUNED_KERNEL)
    variables = dict(NULL_GPU_MODE="count", SGLANG_CACHE_DIR=str(tmp_path), TRITON_CACHE_DIR=str(tmp_path / "triton"))
    cold = on_null_gpu("python", tmp_path / "kernels.py", WITH_BROKEN="1", **variables)
    assert announcements(cold) == [
        "compiling the Triton kernel plain",
        "done",
        "compiling and tuning the Triton kernel tuned",
        "done",
        "compiling the Triton kernel broken",
        "done",
    ]
    assert not announcements(on_null_gpu("python", tmp_path / "kernels.py", **variables))


FLASH_ATTENTION_4 = """
import os
import sys

from megaflow.cluster.shell import Place
from megaflow.cluster.role import MeetingWorker

os.dup2(1, 2)
MeetingWorker(Place(0, 0, 0, 1, "cuda", "127.0.0.1", 1))

import torch
import transformers

from megaflow.engines.megatron import attention, self_check
from megaflow.engines.megatron.on_gpu import set_determinism
from megaflow.models.spec import ModelSpec
from tests.training.trees import ALL_LENGTHS, apart

folder, mode = sys.argv[1:]
spec = ModelSpec.of(transformers.AutoConfig.from_pretrained(folder))
heads = attention.Heads.of(spec, 1, 1)
windows = {layer.window for layer in spec.layer_specs}
gpu = torch.device("cuda")


def attend(tree, window):
    kernel = attention.over(tree, torch.bfloat16, gpu, window, spec.has_sinks, heads)
    tokens = sum(segment.length for segment in tree)
    shapes = [(tokens, heads.queries, heads.size), (tokens, heads.keys, heads.size)]
    shapes += [(tokens, heads.keys, heads.value_size)] + [heads.queries] * spec.has_sinks
    inputs = [torch.empty(shape, dtype=torch.bfloat16, device=gpu, requires_grad=True) for shape in shapes]
    out = kernel(*inputs[:3], 0.1, *inputs[3:])
    out.backward(torch.empty_like(out))
    with torch.no_grad():
        kernel(*(tensor.detach() for tensor in inputs[:3]), 0.1, *(tensor.detach() for tensor in inputs[3:]))


set_determinism(mode == "deterministic")
if mode == "one call":
    attend(apart(700), None)
    later = [apart(1), apart(3, 100), apart(*[900] * 30), apart(20000)]
else:
    self_check._error = lambda fused, plain: 0  # nothing is computed here
    assert self_check.takes_fa4(gpu, torch.bfloat16, heads, any(windows), spec.has_sinks)
    later = ALL_LENGTHS
print("started", flush=True)
for tree in later:
    for window in windows:
        attend(tree, window)
"""
# The heads of released models. The others of their families differ only in the numbers of heads.
RELEASED_HEADS = {
    "Qwen2.5-0.5B-Instruct": None,
    "Qwen3-8B": None,  # and Mistral, Mixtral and Llama-3.1-8B
    "Qwen3-30B-A3B": None,  # and Llama-3.3-70B
    "Qwen3.5-35B-A3B": None,  # and Qwen3-Next
    "DeepSeek-V3": None,
    "gpt-oss-20b": None,
    "GLM-4.5": dict(model_type="glm4_moe", num_attention_heads=96, num_key_value_heads=8, head_dim=128),
    "GLM-4.7-Flash": dict(model_type="glm4_moe_lite"),  # transformers' defaults are the release's
    "Gemma-3-4B": dict(model_type="gemma3_text", num_attention_heads=8, num_key_value_heads=4, sliding_window=1024),
    "Gemma-3-27B": dict(
        model_type="gemma3_text", num_attention_heads=32, num_key_value_heads=16, head_dim=128, sliding_window=1024
    ),
}


def compiled_by_flash_attention_4(name, mode, folder):
    """Returns the names of the kernels that were compiled at the start, and of those compiled later."""
    model = SHAPES / name
    if RELEASED_HEADS[name]:
        model = folder
        (model / "config.json").write_text(json.dumps(RELEASED_HEADS[name]))
    variables = dict(NULL_GPU_MODE="count", SGLANG_CACHE_DIR=str(folder))
    printed = on_null_gpu("python", "-c", FLASH_ATTENTION_4, model, mode, **variables)
    return [re.findall(r"\] compiling the CuTe kernel (\w+)", part) for part in printed.split("started\n")]


def assert_compiled_once_for_an_h100(name, mode, folder):
    at_start, later = compiled_by_flash_attention_4(name, mode, folder)
    assert {"FlashAttentionForwardSm90", "FlashAttentionBackwardSm90"} <= set(at_start)
    assert not later
    kept = list((folder / "flash-attention").rglob("*.o"))
    assert len(kept) == len(at_start)
    assert all(b"sm_90a" in path.read_bytes() for path in kept)


@pytest.mark.slow
def test_flash_attention_4_compiles_for_an_h100_once_for_all_lengths(tmp_path):
    assert_compiled_once_for_an_h100("Qwen3-8B", "one call", tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", RELEASED_HEADS)
def test_the_start_compiles_all_of_flash_attention_4_that_a_family_needs(name, tmp_path):
    assert_compiled_once_for_an_h100(name, "usual", tmp_path)


@pytest.mark.slow
def test_the_deterministic_flash_attention_4_compiles_and_the_next_worker_repeats_none(tmp_path):
    assert_compiled_once_for_an_h100("gpt-oss-20b", "deterministic", tmp_path)
    assert compiled_by_flash_attention_4("gpt-oss-20b", "deterministic", tmp_path) == [[], []]


DELTA_RULE_AFTER_START = """
import sys

import numpy as np
import torch
import torch.distributed as dist
import triton

from megaflow.config.schema.megatron import MegatronConfig
from megaflow.engines.megatron import self_check
from megaflow.engines.megatron.engine import Engine
from megaflow.engines.megatron.packing import Segment
from megaflow.engines.megatron.recurrence import Recurrence
from megaflow.models.hub import Model

variants = set()


class AnyError:
    def __ge__(self, error):  # nothing is computed here
        return True


def note_without_compiling(*, key, fn, **_):
    if fn.module.startswith("fla."):
        variants.add((fn.name, key))
    return True


triton.knobs.runtime.jit_cache_hook = note_without_compiling
triton.runtime.Autotuner._bench = lambda *arguments, **options: [0.0] * 3
self_check._TOLERANCES[torch.bfloat16] = AnyError()
dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
engine = Engine(Model.find(sys.argv[1]), MegatronConfig(), torch.bfloat16)
at_start = set(variants)
sizes = engine.model.spec.delta

for tree in [
    [Segment(np.r_[0:1], 1)],
    [Segment(np.r_[0:20000], 20000)],
    [Segment(np.r_[0:900], 900), Segment(np.r_[0:333, 900:1300], 400), Segment(np.r_[0:334, 1300:1301], 1)],
    [Segment(np.r_[first : first + 64], 64) for first in range(0, 64 * 160, 64)],
]:
    heads = sum(segment.length for segment in tree), sizes.value_heads
    shapes = [(*heads, sizes.key_head_size)] * 2 + [(*heads, sizes.value_head_size), heads, heads]
    inputs = [torch.zeros(shape, dtype=torch.bfloat16, device="cuda", requires_grad=True) for shape in shapes]
    inputs[3] = inputs[3].float()
    recurrence = Recurrence(tree, sizes.taps, torch.bfloat16, engine.device)
    recurrence.delta_rule(*inputs).sum().backward()
    with torch.no_grad():
        recurrence.delta_rule(*inputs)
print(len(at_start), "at the start; later:", sorted(name for name, _ in variants - at_start))
"""


@pytest.mark.slow
def test_flash_linear_attention_needs_no_new_kernel_once_the_engine_has_started(tiny, tmp_path):
    heads = dict(linear_key_head_dim=128, linear_value_head_dim=128, linear_num_key_heads=2, linear_num_value_heads=4)
    model = tiny("qwen3_5_text", **heads)
    variables = dict(NULL_GPU_MODE="count", PYTHONPATH=str(downloaded_extra("fla")), TRITON_CACHE_DIR=str(tmp_path))
    printed = on_null_gpu("python", "-c", DELTA_RULE_AFTER_START, model, **variables)
    assert re.search(r"[1-9]\d* at the start; later: \[\]", printed), printed


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_the_console_names_what_is_compiling_and_a_signal_ends_it_all(tiny, tmp_path, number):
    """This `ptxas` never ends, so the trainer is still compiling whenever the signal comes."""
    ptxas = tmp_path / "ptxas"
    ptxas.write_text('#!/bin/sh\n[ "$1" = --version ] && echo "release 13.0, V13.0.88" || exec sleep 1000\n')
    ptxas.chmod(0o755)
    keys = ["flow=sft", "data={text_as_chat:false,response_key:data_source}", "trainer={device:cuda,n_gpus_per_node:1}"]
    command = ["env", "--default-signal=INT", LAUNCHER, "python", "-m", "megaflow", "train"]
    with Marked() as marked:
        environment = marked.environment | {"NULL_GPU_MODE": "count", "NULL_GPU_PYTHON": sys.executable}
        environment |= {"TRITON_PTXAS_PATH": str(ptxas), "TRITON_CACHE_DIR": str(tmp_path / "triton")}
        del environment["CUDA_VISIBLE_DEVICES"]
        driver = subprocess.Popen(
            [*command, *tiny_overrides(tiny(), tmp_path), *keys], env=environment, stderr=subprocess.PIPE, text=True
        )
        still_compiling = r"note: actor worker 0 on 127.0.0.1 is compiling the Triton kernel \w+, for [\d.]+ s now"
        assert any(re.match(still_compiling, line) for line in driver.stderr)
        assert marked.named("sleep 1000")
        driver.send_signal(number)
        assert driver.wait(120) in (128 + number, -number)
        assert not marked.survivors_after(60)
