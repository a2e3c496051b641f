"""verl's teachers are inference servers on nodes of their own. Ours are Megatron groups, on any pool."""

import re
from collections.abc import Collection

from megaflow.config.schema.distillation import DistillationConfig
from megaflow.config.verl.reading import Read, Settings, further_nodes

DISTILLATION_KEYS = "distillation.nnodes", "distillation.n_gpus_per_node"
_OF_A_SERVER = re.compile(r"distillation\.teacher_models\.[^.]+\.(inference(\..*)?|num_replicas)")
_SIZES = {
    ".inference.tensor_model_parallel_size": ".megatron.tensor_model_parallel_size",
    ".inference.pipeline_model_parallel_size": ".megatron.pipeline_model_parallel_size",
    ".inference.expert_parallel_size": ".megatron.expert_model_parallel_size",
}
_POOL = "teachers"


def is_of_teachers_server(key: str) -> bool:
    return _OF_A_SERVER.fullmatch(key) is not None


def renamed_teacher_key(key: str) -> str:
    for theirs, ours in _SIZES.items():
        if is_of_teachers_server(key) and key.endswith(theirs):
            return key.removesuffix(theirs) + ours
    return key


def distillation_settings(given: Collection[str], read: Read) -> Settings:
    """Give the teachers their nodes, unless the config has pools of its own."""
    has_own_pools = any(key.startswith("placement.pools") for key in given)
    if not read("distillation.enabled") or not read("distillation.nnodes") or has_own_pools:
        return
    teachers = read("distillation.teacher_models")
    roles = read("placement.roles")
    if not isinstance(teachers, dict) or not isinstance(roles, dict):  # that is reported with the keys' other faults
        return
    names = DistillationConfig(True, teachers).teacher_names
    yield from further_nodes(read, "distillation", _POOL, default_gpus=8)
    yield "placement.roles", roles | dict.fromkeys(names, _POOL)
