"""The environment that SGLang gets on a GPU. Making it needs none."""

import os
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import pytest

from megaflow.engines.sglang.arguments import server_arguments
from megaflow.engines.sglang.cuda import prefill_sizes, prepare_cuda
from megaflow.engines.sglang.gate import share_of_card
from megaflow.sampling.messages import Sampling
from megaflow.sampling.settings import sends_whole_tensors
from tests.support.runs import tiny_setup


def test_releasing_memory_gets_the_runtime_and_no_expandable_segments():
    with patch.dict(os.environ, PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True"):
        prepare_cuda(releases_memory=True)
        assert os.environ["PYTORCH_CUDA_ALLOC_CONF"] == "expandable_segments:False"
        assert Path(os.environ["LD_LIBRARY_PATH"].split(":")[0], "libcudart.so.13").exists()
        assert Path(os.environ["PATH"].split(":")[0], "ninja").exists()


@pytest.fixture
def settings(tiny, tmp_path):
    return lambda *overrides: replace(tiny_setup(tiny(), tmp_path, *overrides).engine, device_type="cuda")


@pytest.mark.parametrize(
    ("requests", "replicas", "graphs"), [(16, 1, 16), (1024, 1, 1024), (4096, 2, 1024), (2048, 8, 320), (16, 8, 4)]
)
def test_decode_graphs_cover_what_a_replica_runs(settings, requests, replicas, graphs):
    arguments = server_arguments(replace(settings(), max_requests=requests, replicas=replicas))
    assert arguments["cuda_graph_max_bs_decode"] == graphs <= arguments["max_running_requests"]


def test_prefill_graphs_end_at_what_a_replica_can_be_given_and_are_few_for_whole_batches(settings):
    offered = [4, 8, 12, 16, 48, 64, 96, 128, 160, 256, 512]
    small = replace(settings(), max_requests=16, replicas=4, max_length=20)  # each runs up to 8 requests
    assert prefill_sizes(offered, small) == [4, 8, 16, 64, 128, 160]
    assert prefill_sizes(offered, replace(small, samples_ahead=True)) == offered[:-2]
    assert prefill_sizes(offered, replace(small, max_length=1000)) == [4, 8, 16, 64, 128, 256, 512]
    assert prefill_sizes(offered, replace(small, max_requests=1, max_length=3)) == [4]


@pytest.mark.parametrize(
    ("utilization", "free", "share"), [(0.5, 78, 40), (0.5, 55, 40), (0.5, 45, 33), (0.5, 20, 10), (0.9, 78, 70.2)]
)
def test_what_stays_on_a_card_shrinks_sglangs_share_only_once_there_is_no_room_to_work(utilization, free, share):
    assert share_of_card(utilization, free * 2**30, 80 * 2**30) == pytest.approx(share * 2**30)


def test_sglang_waits_longer_than_the_driver(settings, monkeypatch):
    monkeypatch.setenv("MEGAFLOW_CALL_TIMEOUT_S", "7200")
    arguments = server_arguments(settings())
    assert arguments["watchdog_timeout"] == arguments["dist_timeout"] == 7500


def test_each_way_of_sampling_is_warmed_up(settings):
    ways = settings("rollout.top_p=0.9", "rollout.val_kwargs={temperature:0.5,top_k:20}").warm_up_samplings()
    assert ways == [Sampling(2, 1.0, top_p=0.9), Sampling(2, 0.5, top_k=20), Sampling(2, 0.0)]


def test_the_fp32_head_can_be_turned_off_and_leaves_the_sync_direct(settings):
    assert server_arguments(settings())["enable_fp32_lm_head"] is True
    without = settings("rollout.engine_kwargs.sglang.enable_fp32_lm_head=false")
    assert server_arguments(without)["enable_fp32_lm_head"] is False
    assert not sends_whole_tensors(without.config)
