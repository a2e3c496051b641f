"""The environment that SGLang gets on a GPU. Making it needs none."""

import os
from pathlib import Path
from unittest.mock import patch

import pytest

from megaflow.rollout.cuda import prepare_cuda, require_toolkit


def test_a_missing_toolkit_is_one_line(tmp_path):
    with patch.dict(os.environ, PATH="", CUDA_HOME=str(tmp_path)):
        with pytest.raises(RuntimeError, match=r"^SGLang needs the CUDA 13 toolkit: .*CUDA_HOME$"):
            require_toolkit()
        (tmp_path / "bin").mkdir()
        (tmp_path / "bin/nvcc").touch()
        require_toolkit()


def test_releasing_memory_gets_the_runtime_and_no_expandable_segments():
    with patch.dict(os.environ, PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True"):
        prepare_cuda(releases_memory=True)
        assert os.environ["PYTORCH_CUDA_ALLOC_CONF"] == "expandable_segments:False"
        assert Path(os.environ["LD_LIBRARY_PATH"].split(":")[0], "libcudart.so.13").exists()
        assert Path(os.environ["PATH"].split(":")[0], "ninja").exists()
