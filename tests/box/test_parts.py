"""The parts of `launch/gpu.sh` can still be collected, and the verdicts on their runs are right."""

import json
import os
import re
import subprocess
import sys
from dataclasses import replace

import pytest

from gpu_box import ROOT
from gpu_box.loops import ACCURACY, all_loops, check
from gpu_box.parts import all_parts, gpu_test_files
from gpu_box.schedule import PART_FOLDER
from megaflow.config.load import read_settings
from megaflow.models.families import FAMILIES
from megaflow.preflight.review import review


def test_the_command_lists_its_parts_by_priority_with_only_the_benchmarks_alone(tmp_path):
    printed = subprocess.check_output([ROOT / "launch/gpu.sh", "--list"], cwd=tmp_path, text=True)
    rows = [line.split() for line in printed.splitlines()]
    kinds = dict.fromkeys((name.partition("-")[0], sharing) for name, sharing, *_ in rows)
    shared = [(kind, "shared") for kind in ("tests", "quickstart", "resume", "judge", "family", "soak")]
    assert list(kinds) == [*shared, *((kind, "alone") for kind in ("step", "engine", "verl", "rates"))]
    names = [row[0] for row in rows]
    assert {name.removeprefix("family-") for name in names if name.startswith("family-")} == set(FAMILIES)
    assert names == [part.name for part in all_parts(is_small=True)] and len(set(names)) == len(names)


@pytest.mark.slow
def test_every_gpu_test_can_be_collected_and_is_in_a_part(tmp_path):
    command = [sys.executable, "-m", "pytest", "-m", "gpu", "--collect-only", "-qq", "-p", "gpu_box.pytest_plugin"]
    (tmp_path / "passed.txt").write_text("an earlier test\n")
    variables = os.environ | {PART_FOLDER: str(tmp_path)}
    files = [path for path in ROOT.glob("tests/**/test_*.py") if re.search(r"mark\.gpu", path.read_text())]
    files = [path for path in files if path.parent.name != "emulated"]
    printed = subprocess.check_output([*command, *files], cwd=ROOT, env=variables, text=True)
    collected = {line.partition(":")[0] for line in printed.splitlines() if line.startswith("tests/")}
    assert collected == set(map(str, gpu_test_files()))


@pytest.mark.parametrize("is_small", [False, True])
def test_the_keys_of_every_run_pass_the_checks(tiny, tmp_path, is_small):
    """The families' runs differ only in their models, apart from these two."""
    families = {"family-qwen3_moe": "qwen3_moe", "family-qwen3_next": "qwen3_next"}
    for name, loop in all_loops(is_small).items():
        if name.startswith("family-") and name not in families:
            continue
        model = tiny(families.get(name, "qwen3"), max_position_embeddings=2048)
        recipe, *keys = loop.commands(model, tmp_path)[0]
        loaded = read_settings(recipe, keys)
        assert not review(loaded.config, loaded.faults, is_plan=True).faults, name


GOOD = {"actor/grad_norm": 1.0, "timing_s/step": 1.0, "training/rollout_logprob_gap": 0.02}


@pytest.mark.parametrize(
    ("last_row", "resumes_after", "complaint"),
    [
        ({"step": 2, ACCURACY: 0.9}, None, None),
        ({"step": 2, ACCURACY: 0.3}, None, "should have risen"),
        ({"step": 3, ACCURACY: 0.9}, None, "each of its 2 steps"),
        ({"step": 2, ACCURACY: 0.9, "actor/grad_norm": None}, None, "finite"),
        ({"step": 2, ACCURACY: 0.9}, 1, "should have resumed"),
    ],
)
def test_a_run_that_ends_well_can_still_fall_short(tmp_path, capsys, last_row, resumes_after, complaint):
    rows = [{"step": 0, ACCURACY: 0.2}, GOOD | {"step": 1}, GOOD | last_row]
    (tmp_path / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    loop = replace(all_loops(False)["quickstart"], steps=2, resumes_after=resumes_after)
    if complaint:
        with pytest.raises(SystemExit, match=complaint):
            check(loop, tmp_path)
    else:
        check(loop, tmp_path)
        assert "result: held-out accuracy 0.200 to 0.900" in capsys.readouterr().out
