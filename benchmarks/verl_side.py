"""verl's trainer, for `versus_verl.py`: `verl_side.py key=value ...`, with verl and this folder on PYTHONPATH.

It gets a private Ray node of the kind that megaflow starts, which ends with this process. The metrics and the workers'
logs go to the current folder.
"""

import json
import os
import shutil
import sys
from pathlib import Path

from megaflow.cluster.session import ray_session
from megaflow.cluster.toolkit import export_kernel_cache, export_toolkit
from megaflow.engines.sglang.cuda import prepare_cuda
from megaflow.internals.ray import logs_of_this_node

_LEAST_CPUS = 16  # verl reserves cores for its workers, and waits for ever on a node with too few


def set_environment() -> None:
    export_kernel_cache()  # megaflow's own, so that SGLang's kernels are built once for both
    export_toolkit()
    prepare_cuda(releases_memory=True)
    for name in "RAY_ADDRESS", "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF":  # verl sets up the allocator itself
        os.environ.pop(name, None)
    os.environ.update(
        VERL_USE_EXTERNAL_MODULES="verl_changes",
        VERL_FILE_LOGGER_PATH=str(Path("metrics.jsonl").absolute()),
        TRANSFER_QUEUE_ENABLE="1",
        RAY_OVERRIDE_RESOURCES=json.dumps({"CPU": max(len(os.sched_getaffinity(0)), _LEAST_CPUS)}),
        SGLANG_HOST_IP="127.0.0.1",
        HF_HUB_OFFLINE="1",
        HF_DATASETS_CACHE=str(Path("datasets").absolute()),
        LIGER_KERNEL_IMPL_ROPE="nvidia-triton",  # as fast on Hopper as its CuTe kernel
    )

    from verl.trainer.constants_ppo import get_ppo_ray_runtime_env

    os.environ.update(get_ppo_ray_runtime_env()["env_vars"])  # verl gives these only to a Ray that it starts


def main() -> None:
    set_environment()

    import hydra
    from verl.trainer import main_ppo

    configs = Path(main_ppo.__file__).with_name("config")
    with hydra.initialize_config_dir(str(configs), version_base=None):
        config = hydra.compose("ppo_trainer", sys.argv[1:])
    with ray_session():
        try:
            main_ppo.main(config)
        finally:
            shutil.copytree(logs_of_this_node(), "logs", dirs_exist_ok=True)


if __name__ == "__main__":
    main()
