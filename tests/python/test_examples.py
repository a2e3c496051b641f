"""The notebook in a real kernel, and GRPO on the clients. Both download SmolLM2, unless it is cached."""

import ast
import os
import re
import subprocess
import sys
from pathlib import Path
from statistics import fmean

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]
EXAMPLES = Path(__file__).parents[2] / "examples"
ENVIRONMENT = {name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "OMP_"))}


def test_the_notebook_learns_and_leaves_no_process(tmp_path):
    import nbclient
    import nbformat

    notebook = nbformat.read(EXAMPLES / "python.ipynb", as_version=4)
    notebook.cells.append(nbformat.v4.new_code_cell("import psutil; psutil.Process().children(recursive=True)"))
    client = nbclient.NotebookClient(notebook, timeout=1200, resources={"metadata": {"path": str(tmp_path)}})
    client.execute(env=ENVIRONMENT)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    results = [output.data["text/plain"] for output in outputs if output.output_type == "execute_result"]
    rewards, answers, taught, processes = map(ast.literal_eval, results)
    assert fmean(rewards[-3:]) > rewards[0] + 0.3
    assert len(answers) == 4 and taught == "Sixteen." and processes == []
    assert any("step 8/8" in output.get("text", "") for output in outputs)


def test_grpo_on_the_clients_learns(tmp_path):
    command = [sys.executable, EXAMPLES / "grpo_on_clients.py"]
    printed = subprocess.check_output(command, cwd=tmp_path, env=ENVIRONMENT, text=True)
    print(printed)
    rewards = [float(reward) for reward in re.findall(r"reward ([\d.]+)", printed)]
    assert fmean(rewards[-3:]) > rewards[0] + 0.3  # only the first is of the untrained model
    assert (tmp_path / "runs/grpo_on_clients/config.json").exists()
