"""The training engine's GPU tests, on the null GPU."""

import re

import pytest

from tests.emulated.launcher import ROOT, on_null_gpu, pytest_on_null_gpu
from tests.emulated.support import downloaded_extra

ENGINE_TESTS = sorted((ROOT / "tests/training").glob("test_gpu*.py"))
# Every rank of every case imports Megatron anew, so the default suite takes the kernels and a few cases.
FIRST_CHOICE = " or ".join(
    [
        "test_gpu_kernels",
        "test_gpu_losses",
        "(test_gpu_attention and not family)",
        "(float32_equals and mixtral)",
        "(host_wait and qwen3_moe)",
        "(offloading and actor)",
        "adams_state",
    ]
)
WITH_TRANSFORMER_ENGINE = " or ".join(
    [
        "(float32_equals and not pp)",
        "((bfloat16_stays or checkpoint_resumes) and (qwen3_moe or offload))",
        "test_gpu_optimizer",
    ]
)
COMPILE_KERNELS = """
import importlib, pkgutil, torch, triton
from megaflow.engines.megatron import kernels, self_check

for dtype in torch.bfloat16, torch.float32:
    for _, operation in self_check._operations(dtype, True):
        operation(torch.device("cuda"))
for module in pkgutil.iter_modules(kernels.__path__, f"{kernels.__name__}."):
    for kernel in vars(importlib.import_module(module.name)).values():
        if isinstance(kernel, triton.JITFunction):
            for compiled in kernel.device_caches[0][0].values():
                name = f"{module.name.rpartition('.')[2]}.{kernel.__name__}"
                print(name, f"sm_{compiled.metadata.target.arch}", compiled.asm["cubin"][1:4].decode())
"""


def test_the_kernels_and_a_choice_of_cases():
    pytest_on_null_gpu(*ENGINE_TESTS, "-k", FIRST_CHOICE)


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_the_other_cases():
    pytest_on_null_gpu(*ENGINE_TESTS, "-k", f"not ({FIRST_CHOICE} or precision_aware)", timeout=3500)


def test_every_triton_kernel_compiles_for_an_h100_and_launches():
    """A kernel that the check at start-up leaves out is missing here too."""
    launched = {
        f"{path.stem}.{name} sm_90 ELF"
        for path in (ROOT / "megaflow/engines/megatron/kernels").glob("*.py")
        for name in re.findall(r"^ +(_\w+)\[.*\]\(", path.read_text(), re.MULTILINE)
    }
    assert "swiglu._gate sm_90 ELF" in launched
    assert set(on_null_gpu("python", "-c", COMPILE_KERNELS, NULL_GPU_MODE="count").splitlines()) == launched


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_the_engines_benchmark_agrees_with_transformers_and_liger():
    """It stops if the sides differ in the loss or the gradient's norm. Liger is downloaded once."""
    printed = on_null_gpu("python", "benchmarks/gpu_engine.py", "--small", "--steps=1", timeout=1700)
    assert printed.count("times as fast as transformers") == printed.count("times as fast as liger") == 6


@pytest.fixture(scope="module")
def transformer_engine():
    return downloaded_extra("te", "onnx", "onnxscript", "onnx-ir", "nvdlfw-inspect")


@pytest.mark.slow
def test_the_model_is_built_of_transformer_engines_layers_where_that_is_installed(transformer_engine):
    code = "from megaflow.engines.megatron import model; from megatron.core import optimizer\n"
    code += "print(model.HAVE_TE, optimizer.Adam)"
    printed = on_null_gpu("python", "-c", code, PYTHONPATH=str(transformer_engine))
    assert "True <class 'transformer_engine.pytorch.optimizers.fused_adam.FusedAdam'>" in printed


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_with_transformer_engines_python_the_engine_equals_transformers(transformer_engine):
    pytest_on_null_gpu(*ENGINE_TESTS, "-k", WITH_TRANSFORMER_ENGINE, PYTHONPATH=str(transformer_engine), timeout=3500)


CHECK_DELTA_RULE = """
import torch
from fla.ops import gated_delta_rule
from megaflow.engines.megatron.self_check import DeltaRuleShape, check_kernels
from megaflow.errors import RunError

check_kernels(torch.device("cuda"), torch.bfloat16, False, DeltaRuleShape(2, 64, 64, 64))
check_kernels.cache_clear()
kernel = gated_delta_rule.chunk_gated_delta_rule
gated_delta_rule.chunk_gated_delta_rule = lambda *inputs, initial_state, **options: kernel(*inputs, **options)
try:
    check_kernels(torch.device("cuda"), torch.bfloat16, False, DeltaRuleShape(2, 64, 64, 64))
except RunError as error:
    print(error)
"""


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_flash_linear_attention_equals_the_plain_delta_rule_and_transformers():
    """The check at start-up has to pass, and to notice a kernel that forgets a prefix's state."""
    with_fla = dict(PYTHONPATH=str(downloaded_extra("fla")), timeout=1700)
    assert "delta rule on NVIDIA" in on_null_gpu("python", "-c", CHECK_DELTA_RULE, **with_fla)
    pytest_on_null_gpu(*ENGINE_TESTS, "-k", "bfloat16_gradients and qwen3_5", **with_fla)
