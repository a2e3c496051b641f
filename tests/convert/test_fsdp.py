"""Shards that verl wrote, and shards that torch's own DTensors make here."""

import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file

from tests.convert.files import MakesFolder, assert_same_bits, companions, cut_off, tensors_in
from tests.support.ranks import run_ranks

FROM_VERL = Path(__file__).parents[3] / "shared/data/verl-fsdp"


@pytest.mark.parametrize("name", ["hybrid-2x2", "uneven-3-ranks"])
def test_shards_written_by_verl(tmp_path, convert, name):
    if not FROM_VERL.is_dir():
        pytest.skip(f"verl's checkpoints are not in {FROM_VERL}")
    convert(FROM_VERL / name / "global_step_1", tmp_path / "out")
    expected = load_file(FROM_VERL / name / "expected.safetensors")
    if "model.embed_tokens.weight" not in expected:  # a tied weight is there once, under the other of its two names
        expected["model.embed_tokens.weight"] = expected.pop("lm_head.weight")
    assert_same_bits(tensors_in(tmp_path / "out"), expected)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").chat_template


def _save_shards(folder):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

    line, grid = init_device_mesh("cpu", (4,)), init_device_mesh("cpu", (2, 2))

    def spread(tensor, mesh, *placements):
        return distribute_tensor(tensor, mesh, placements, src_data_rank=None)

    ways = {
        "rows": lambda t: spread(t, line, Shard(0)),
        "columns": lambda t: spread(t, line, Shard(1)) if t.ndim > 1 else t,
        "hybrid": lambda t: spread(t, grid, Replicate(), Shard(0)),
        "grid": lambda t: spread(t, grid, Shard(t.ndim - 1), Shard(0)),
        "nested": lambda t: spread(t, grid, Shard(0), Shard(0)),
        "plain": lambda t: t.t().contiguous().t(),
        "partial": lambda t: DTensor.from_local(t, line, [Partial()]),
    }
    for name, (way, state) in torch.load(folder / "states.pt").items():
        shards = {key: ways[way](tensor) for key, tensor in state.items()}
        torch.save(shards, folder / name / shard(dist.get_rank()))


def shard(rank):
    return f"model_world_size_4_rank_{rank}.pt"


WAYS = ["rows", "columns", "hybrid", "grid", "nested", "plain"]
UNEVEN = dict(intermediate_size=5)  # four ranks get 2, 2, 1 and 0


@pytest.fixture(scope="module")
def shards(tiny, tmp_path_factory):
    folder, states = tmp_path_factory.mktemp("fsdp"), {}
    causal, critic = transformers.AutoModelForCausalLM, transformers.AutoModelForTokenClassification
    models = {way: (way, tiny(**UNEVEN), causal, {}) for way in [*WAYS, "partial"]}
    models |= {family: ("rows", tiny(family), causal, {}) for family in ("mixtral", "qwen3_moe")}
    models["critic"] = "rows", tiny("qwen2"), critic, dict(num_labels=1)
    for name, (way, model, kind, options) in models.items():
        companions(model, folder / name / "huggingface")
        states[name] = way, dict(kind.from_pretrained(model, **options).state_dict())
    states["critic"][1]["score.bias"].fill_(0.25)
    torch.save(states, folder / "states.pt")
    run_ranks(4, _save_shards, folder)
    return folder


@pytest.fixture
def role(shards, tmp_path):
    return shutil.copytree(shards / "rows", tmp_path / "actor")


@pytest.mark.parametrize("way", WAYS)
def test_shards_are_joined_by_their_placements(tiny, shards, tmp_path, convert, way):
    convert(shards / way, tmp_path / "out")
    assert_same_bits(tensors_in(tmp_path / "out"), tensors_in(tiny(**UNEVEN)))


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_fused_experts_get_the_names_that_transformers_saves(tiny, shards, tmp_path, convert, family):
    convert(shards / family, tmp_path / "out")
    assert_same_bits(tensors_in(tmp_path / "out"), tensors_in(tiny(family)))


def test_a_critic_keeps_its_bias(shards, tmp_path, convert, refused):
    assert "score.bias" in refused(shards / "critic", tmp_path / "out", "--to", "megatron")
    convert(shards / "critic", tmp_path / "out")
    model = transformers.AutoModelForTokenClassification.from_pretrained(tmp_path / "out")
    assert model.config.architectures == ["Qwen2ForTokenClassification"]
    assert_same_bits(model.state_dict(), torch.load(shards / "states.pt")["critic"][1])


def test_a_partial_placement_is_refused(shards, tmp_path, refused):
    assert "is placed as Partial" in refused(shards / "partial", tmp_path / "out")


@pytest.mark.parametrize(("damage", "word"), [(cut_off, "cut off"), (Path.unlink, "missing")])
@pytest.mark.parametrize("rank", [0, 3])
def test_a_damaged_shard_is_named(role, tmp_path, refused, rank, damage, word):
    damage(role / shard(rank))
    assert f"{shard(rank)} is {word}" in refused(role, tmp_path / "out")


@pytest.mark.parametrize("rank", [1, 3])
def test_one_ranks_file_cannot_stand_in_for_anothers(role, tmp_path, refused, rank):
    shutil.copyfile(role / shard(0), role / shard(rank))
    assert "model.embed_tokens.weight" in refused(role, tmp_path / "out")


def test_two_world_sizes_need_the_config(tiny, role, tmp_path, convert, refused):
    (role / "model_world_size_2_rank_0.pt").touch()
    assert "[2, 4]" in refused(role, tmp_path / "out")
    (role / "fsdp_config.json").write_text('{"FSDP_version": 2, "world_size": 4}')
    convert(role, tmp_path / "out")
    assert_same_bits(tensors_in(tmp_path / "out"), tensors_in(tiny(**UNEVEN)))


def test_a_shard_runs_no_code(role, tmp_path, refused):
    torch.save({"model.norm.weight": MakesFolder(tmp_path / "trace")}, role / shard(1))
    assert f"{shard(1)} is not a tensor" in refused(role, tmp_path / "out")
    assert not (tmp_path / "trace").exists()
