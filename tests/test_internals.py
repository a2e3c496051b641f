"""Each library's private names are used in one module, and the installed library still has them."""

import ast
import importlib.metadata
import operator
import re
from pathlib import Path

import pytest
import torch
from torch.distributed.distributed_c10d import ProcessGroup

import megaflow

pytestmark = pytest.mark.quick

PACKAGE = Path(megaflow.__file__).parent
OF_THE_STANDARD_LIBRARY = {"_exit", "_replace", "_asdict", "_fields", "_field_defaults", "_current_frames"}
# Where each name is defined. The source is read, since importing an engine takes half a minute.
DEFINED_IN = {
    "megatron": {
        "_get_cuda_rng_state": "megatron/core/tensor_parallel/random.py",
        "_set_cuda_rng_state": "megatron/core/tensor_parallel/random.py",
        "_linear_forward": "megatron/core/tensor_parallel/layers.py",
        "_grad_accum_fusion_available": "megatron/core/tensor_parallel/layers.py",
        "_get_model_param_range_map": "megatron/core/optimizer/distrib_optimizer.py",
        "_replace_state_dict_keys_with_sharded_keys": "megatron/core/dist_checkpointing/strategies/torch.py",
    },
    "sglang": {
        "_bind_threads_if_cpu": "sglang/srt/distributed/bootstrap.py",
        "_init_cpu_threads_env": "sglang/srt/distributed/bootstrap.py",
        "_compute_lm_head": "sglang/srt/layers/logits_processor.py",
        "_set_envs_and_config": "sglang/srt/entrypoints/engine.py",
        "_scheduler_init_result": "sglang/srt/entrypoints/engine.py",
        "_maybe_collect_routed_experts": "sglang/srt/managers/scheduler_components/batch_result_processor.py",
        "_gather_attn_tp_logits": "sglang/srt/layers/logits_processor.py",
        "_is_cpu": "sglang/srt/model_executor/forward_batch_info.py",
        "_engine_paused": "sglang/srt/managers/scheduler.py",
    },
    # Its others are imported, which checks them.
    "ray": {"_do_request": "ray/dashboard/modules/dashboard_sdk.py", "_global_node": "ray/_private/worker.py"},
}
DISTRIBUTIONS = {"megatron": "megatron-core", "sglang": "sglang", "ray": "ray"}


def private_names(path):
    """The private attributes that a file uses of other objects than `self`, and those that end a dotted string."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Attribute) and re.match("_[a-zA-Z]", node.attr) and ast.unparse(node.value) != "self":
            yield node.attr
        elif isinstance(node, ast.Constant) and re.fullmatch(r"[\w.]+\._[a-z]\w+", str(node.value)):
            yield node.value.rpartition(".")[2]


def test_no_other_module_uses_a_librarys_private_name():
    files = [path for path in PACKAGE.rglob("*.py") if path.parent.name != "internals"]
    own = {name for path in files for name in re.findall(r"def (_\w+)", path.read_text())}
    used = {(path.name, name) for path in files for name in private_names(path)}
    assert not {(file, name) for file, name in used if name not in own | OF_THE_STANDARD_LIBRARY}
    assert not [path for path in files if re.search(r"(?m)^ *(from|import) [\w.]*\._[a-z]", path.read_text())]


@pytest.mark.parametrize("library", DEFINED_IN)
def test_the_installed_library_defines_each_private_name(library):
    assert set(private_names(PACKAGE / f"internals/{library}.py")) <= set(DEFINED_IN[library])
    for name, file in DEFINED_IN[library].items():
        source = importlib.metadata.distribution(DISTRIBUTIONS[library]).locate_file(file).read_text()
        assert re.search(rf"def {name}\(|\b{name} = ", source), name


def test_the_installed_pytorch_has_each_private_name():
    of_torch = [
        "cuda.memory._snapshot",
        "cuda.memory._record_memory_history",
        "cuda.memory._dump_snapshot",
        "_C._accelerator_setAllocatorSettings",
        "_assert_async",
        "_foreach_mul_",
        "_efficientzerotensor",
        "_dynamo.config.disable",
        "distributed.ProcessGroupNCCL._start_coalescing",
        "distributed.ProcessGroupNCCL._end_coalescing",
    ]
    operator.attrgetter(*of_torch)(torch)
    assert hasattr(ProcessGroup, "_get_backend")
    checked = {"_get_backend", *(part for name in of_torch for part in name.split("."))}
    assert set(private_names(PACKAGE / "internals/pytorch.py")) <= checked
