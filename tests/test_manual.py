"""The README and the docs: their links, their keys, and the commands of the task pages."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from megaflow.config.keys import KEYS
from megaflow.config.load import read_settings

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
WALKED = [ROOT / "README.md", *sorted(ROOT.glob("docs/tasks/*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
NEXT_BLOCK = "--- the next block ---"


def anchors(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.quick
def test_every_link_leads_somewhere():
    broken = []
    for page in PAGES:
        for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", BLOCK.sub("", page.read_text())):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append((page.name, link))
    assert not broken


@pytest.mark.quick
def test_every_key_that_a_task_page_names_exists():
    sections = "|".join({key.partition(".")[0] for key in KEYS if "." in key})
    text = " ".join(page.read_text() for page in WALKED)
    named = set(re.findall(rf"(?<![\w./-])((?:{sections})\.[\w.]*\w)[=`]", text)) - {"reward.py"}
    faults = read_settings(None, [f"{key}=null" for key in named]).faults
    assert len(named) > 30 and not [fault for fault in faults if "not a known key" in fault]


def as_script(block):
    """A block has to succeed, or to end with the status that its last comment gives."""
    if block.startswith("# Needs GPUs"):
        return ""
    if expected := re.search(r"# exits with status (\d)\n$", block):
        return f"status=0\n{{\n{block}}} || status=$?\n[ $status = {expected[1]} ]\n"
    return block


def without_numbers(text):
    return " ".join(re.sub(r"-?\d[\d.,]*(e-\d+)?", "0", text).split())


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual") / "clone"
    subprocess.run(["git", "clone", "--quiet", ROOT, folder], check=True)
    subprocess.run(["bash", "-e", "launch/environment.sh"], cwd=folder, check=True)
    return folder


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("page", WALKED, ids=lambda page: page.stem)
def test_a_page_runs_as_typed_in_a_fresh_clone(clone, page):
    blocks = BLOCK.findall((clone / page.relative_to(ROOT)).read_text())
    commands = [as_script(block) if language == "bash" else "" for language, block in blocks]
    script = "".join(f"{command}echo; echo '{NEXT_BLOCK}'\n" for command in commands)
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "OMP_", "CUDA_"))}
    inherited["PATH"] = os.pathsep.join(path for path in os.get_exec_path() if path != str(ROOT / ".venv/bin"))
    finished = subprocess.run(
        ["bash", "-e", "-o", "pipefail", "-c", script],
        cwd=clone,
        env=inherited | {"PYTEST_ADDOPTS": "--collect-only -qq"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    print(finished.stdout)
    assert finished.returncode == 0
    outputs = finished.stdout.split(NEXT_BLOCK)
    shown = [
        (line, outputs[index - 1])
        for index, (language, block) in enumerate(blocks)
        if language == "text"
        for line in block.splitlines()
        if line != "..."
    ]
    assert not [line for line, output in shown if without_numbers(line) not in without_numbers(output)]
    assert not subprocess.check_output(["git", "status", "--short"], cwd=clone)
