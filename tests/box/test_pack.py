"""The pieces of `launch/pack.sh`. tests/emulated/test_gpu_box.py runs from whole packs."""

import hashlib
import importlib.metadata
import shutil
import subprocess
import sys

import pytest

from gpu_box import ROOT
from gpu_box.fatbins import keep_kernels_for
from gpu_box.pack import SITE, packages_on_the_box
from gpu_box.unpack import _link_from_box
from megaflow.errors import UserError


def test_a_package_is_left_to_the_box_if_it_has_our_version_or_is_named_bare():
    numpy = importlib.metadata.version("numpy")
    listing = f"NumPy=={numpy}\ntorch==2.11.0\n# a remark\nnvidia_cublas\nunknown==1\n-e /home/me\nmegaflow==0.1.0\n"
    assert packages_on_the_box(listing) == {"numpy": numpy, "nvidia-cublas": None}
    with pytest.raises(UserError, match="names nunpy"):
        packages_on_the_box("nunpy")


def test_unpacking_links_the_boxs_packages_and_names_those_that_it_lacks(tmp_path):
    with pytest.raises(SystemExit, match=r"absent \(missing\), psutil \(.* in place of 0.1\)"):
        _link_from_box({"absent": None, "psutil": "0.1"}, tmp_path)
    _link_from_box({"psutil": None}, tmp_path)
    subprocess.run([sys.executable, "-S", "-B", "-c", "import psutil"], cwd=tmp_path, check=True)


def test_unpacking_refuses_a_damaged_part_and_a_folder_that_is_in_use(tmp_path):
    script = shutil.copy(ROOT / "launch/unpack.sh", tmp_path)
    (tmp_path / "SHA256SUMS").write_text(f"{hashlib.sha256(b'whole').hexdigest()}  part-00000\n")
    (tmp_path / "part-00000").write_bytes(b"who")
    for target, complaint in (tmp_path / "new", "Copy those parts again"), (tmp_path, "is not empty"):
        refused = subprocess.run(["bash", script, target], capture_output=True, text=True)
        assert refused.returncode == 2 and complaint in refused.stderr
    assert not (tmp_path / "new").exists()


def kernels_in(library, folder):
    """Return the machine code that NVIDIA's own tool finds, with the architecture of each."""
    folder.mkdir()
    tool = SITE / "triton/backends/nvidia/bin/cuobjdump"
    subprocess.run([tool, "--extract-elf", "all", library], cwd=folder, check=True, capture_output=True)
    return sorted((path.suffixes[-2], hashlib.sha256(path.read_bytes()).digest()) for path in folder.iterdir())


@pytest.mark.slow
def test_slimming_keeps_a_cards_kernels_bit_for_bit_and_drops_the_others(tmp_path):
    original = SITE / "torch/lib/libtorch_cuda.so"
    library = shutil.copy(original, tmp_path / "slim.so")
    keep_kernels_for(library, 90)
    before, after = kernels_in(original, tmp_path / "before"), kernels_in(library, tmp_path / "after")
    wanted = [kernel for kernel in before if kernel[0] in (".sm_90", ".sm_90a")]
    assert 100 < len(wanted) < len(before) / 2
    assert [kernel for kernel in after if kernel[0] in (".sm_90", ".sm_90a")] == wanted
    assert len(set(after) - set(wanted)) <= 1  # what stands in the containers that have nothing for this card
    for folder in "before", "after":
        shutil.rmtree(tmp_path / folder)
    library.unlink()
