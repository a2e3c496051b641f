import pickle
import subprocess
import sys

from megaflow.models.hub import Model

TWO_WRITERS = """
import pickle, sys, time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
import torch
from megaflow.weights.export import write_companions

folder = Path(sys.argv[1])
model = pickle.loads((folder / "model.pickle").read_bytes())
assert "transformers" not in sys.modules
with ThreadPoolExecutor(1) as background:
    save = background.submit(write_companions, folder / "checkpoint", model, torch.float32)
    while "transformers" not in sys.modules and not save.done():
        time.sleep(0.001)
    write_companions(folder / "final", model, torch.float32)
    save.result()
"""


def test_an_export_may_overlap_the_first_save(tiny, tmp_path):
    """Both import transformers, which replaces its own module while it loads."""
    (tmp_path / "model.pickle").write_bytes(pickle.dumps(Model.find(str(tiny()))))
    subprocess.run([sys.executable, "-c", TWO_WRITERS, tmp_path], check=True, timeout=120)
    assert (tmp_path / "final/config.json").read_text() == (tmp_path / "checkpoint/config.json").read_text()
