"""TensorBoard, W&B in its offline mode, warnings and the report."""

import json
from html.parser import HTMLParser

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from megaflow.cli import main
from megaflow.models.flops import forward_flops
from megaflow.models.hub import Model
from megaflow.tracking.symptoms import Symptoms
from tests.cluster.processes import wait_for
from tests.support import oracle
from tests.support.runs import read_metrics, tiny_run, train, write_rows

SCORE = "critic/score/mean"


def wandb_history(folder):
    """The ids of its offline runs, and each row that they would upload."""
    from wandb.proto.wandb_internal_pb2 import Record

    ids, rows = set(), []
    for path in sorted(folder.glob("wandb/offline-run-*/*.wandb")):
        # LevelDB's log format: blocks of 32 KiB, in which each fragment has a header of 7 bytes.
        data, position, message = path.read_bytes(), 7, b""
        while position < len(data):
            if (left := -position % 2**15) and left < 7:
                position += left
                continue
            size, kind = int.from_bytes(data[position + 4 : position + 6], "little"), data[position + 6]
            message, position = message + data[position + 7 : position + 7 + size], position + 7 + size
            if kind in (1, 4):  # a whole record, or its last fragment
                record, message = Record.FromString(message), b""
                ids |= {record.run.run_id} - {""}
                items = {
                    item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in record.history.item
                }
                rows += [items] if items else []
    return ids, rows


def test_a_crash_at_5_and_a_resume_from_3_show_each_step_once(shells, tiny, tmp_path, monkeypatch, capsys):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR":
        monkeypatch.setenv(name, str(tmp_path / "home"))
    keys = [
        "trainer={total_training_steps:6,save_freq:3,logger:[tensorboard,wandb]}",
        f"trainer={{rollout_data_dir:'{tmp_path / 'all'}',validation_data_dir:'{tmp_path / 'val'}'}}",
        f"data.val_files={write_rows(tmp_path / 'val.jsonl', ['9+9='])}",
    ]
    with pytest.raises(KeyboardInterrupt), tiny_run(shells, tiny(), tmp_path, *keys) as run:
        draw = run.feed.source.prompts_for

        def crashing_draw(step):
            if step == 5:
                wait_for((tmp_path / "run/global_step_3/megaflow.json").exists, 30)
                raise KeyboardInterrupt  # after any other failure, the run would save step 4
            return draw(step)

        run.feed.source.prompts_for = crashing_draw
        run.setup.flow(run)
    assert (
        main(["report", str(tmp_path / "run")]) == 0
        and "Not finished · step 4" in (tmp_path / "run/report.html").read_text()
    )
    rows = train(shells, tiny(), tmp_path, *keys)
    assert [row["step"] for row in rows] == list(range(7))
    assert main(["report", str(tmp_path / "run")]) == 0
    page = (tmp_path / "run/report.html").read_text()
    assert "resumed after step 3" in page and 'id="resume"' in page and page.count("<section") == 16

    expected = [(row["step"], pytest.approx(row[SCORE])) for row in rows[1:]]
    events = EventAccumulator(str(tmp_path / "run/tensorboard"), purge_orphaned_data=False).Reload()
    assert [(event.step, event.value) for event in events.Scalars(SCORE)] == expected
    ids, history = wandb_history(tmp_path / "run")
    assert len(ids) == 1 and [(row["_step"], row[SCORE]) for row in history if SCORE in row] == expected

    out, err = capsys.readouterr()
    assert "step 2/6" not in out and "% of the responses were cut off" in err
    assert all(0 < row["perf/mfu/actor"] < 1 and row["timing_per_token_ms/gen"] > 0 for row in rows[1:])
    samples = [json.loads(line) for line in (tmp_path / "all/6.jsonl").read_text().splitlines()]
    assert sum(sample["score"] for sample in samples) / 16 == pytest.approx(read_metrics(tmp_path / "run")[6][SCORE])
    assert (tmp_path / "val/6.jsonl").read_bytes() == (tmp_path / "run/samples/val_6.jsonl").read_bytes()


@pytest.mark.quick
@pytest.mark.parametrize("family", ["qwen2", "mixtral"])
def test_flops_equal_pytorchs_count(tiny, family):
    model, spec = oracle.load(tiny(family)), Model.find(str(tiny(family))).spec
    model.set_attn_implementation("eager")
    with FlopCounterMode(display=False) as counter:
        model(torch.arange(20)[None], logits_to_keep=9)
    masked_half = spec.layers * 2 * spec.query_size * 20**2  # eager attention computes it, and need not
    assert forward_flops(spec, 12, [9], 9) == pytest.approx(counter.get_total_flops() - masked_half, rel=1e-3)


@pytest.mark.quick
def test_warnings_are_in_words_and_do_not_flood():
    symptoms, healthy = Symptoms(), {"critic/score/max": 1, "critic/score/min": 0, "response_length/clip_ratio": 0.5}
    assert not [*symptoms.warnings(1, healthy), *symptoms.warnings(1, {"train/loss": 1})]
    sick = {
        "critic/score/max": 0,
        "critic/score/min": 0,
        "response_length/clip_ratio": 0.75,
        "critic/skipped_updates": 2,
    }
    skipped, equal, cut_off = symptoms.warnings(1, sick)
    assert "critic skipped 2 update(s)" in skipped and "every response scored 0" in equal and "75%" in cut_off
    assert [len(list(symptoms.warnings(step, sick))) for step in range(2, 12)] == [1] * 8 + [3, 1]


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.links, self.text = set(), set(), ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links |= {value for name, value in attributes if name.endswith(("href", "src")) and value[0] != "#"}

    def handle_data(self, data):
        self.text += data


@pytest.mark.quick
def test_the_report_loads_nothing_and_keeps_text_as_text(tmp_path):
    markup = "</td></svg><script>alert(1)</script><img src=x> $\\frac{$ {{ 7 * 7 }} \u2028 答"
    rows = [
        {"step": step, SCORE: step / 900, f"val-core/{markup}/acc": None if step % 9 else 0.5} for step in range(900)
    ]
    rows = [row | {"timing_s/step": 2, "timing_s/gen": 1.5, f"timing_s/{markup}": 0.5} for row in rows]
    (tmp_path / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows) + '{"step": 900, "cri')
    (tmp_path / "samples").mkdir()
    sample = {"step": 9, "question": "Q", "output": f"said {markup}", "gts": 7, "score": 1.0}
    (tmp_path / "samples/val_9.jsonl").write_text(json.dumps(sample, ensure_ascii=False) + "\n")
    (tmp_path / "config.yaml").write_text(markup)
    assert main(["report", str(tmp_path), "--output", str(tmp_path / "page.html")]) == 0
    page = Page((tmp_path / "page.html").read_text())
    assert "svg" in page.tags and not page.tags & {"script", "img", "link"} and not page.links
    assert all(text in page.text for text in (f"said {markup}", f"val-core/{markup}/acc", "gen 1.50 s", "step 899"))


@pytest.mark.quick
@pytest.mark.parametrize("pattern", ["train-source/{}/score/mean", "reward/{}/mean"])
def test_the_report_names_the_metrics_that_it_has_no_room_to_draw(tmp_path, pattern):
    names = [pattern.format(f"<{letter}>") for letter in "abcdefghijklmnop"]
    (tmp_path / "metrics.jsonl").write_text(json.dumps({"step": 1} | dict.fromkeys(names, 0.5)) + "\n")
    assert main(["report", str(tmp_path)]) == 0
    drawn, _, rest = Page((tmp_path / "report.html").read_text()).text.partition("These have no curve")
    assert [name for name in names if name in drawn] == names[:14]
    assert rest.splitlines()[0].endswith(": " + ", ".join(names[14:]))


@pytest.mark.quick
def test_a_folder_that_is_no_run_is_named(tmp_path, capsys):
    assert main(["report", str(tmp_path)]) == 2 and "is not a run folder" in capsys.readouterr().err
    (tmp_path / "metrics.jsonl").write_text('{"step": 1, "loss": "high"}\n')
    assert main(["report", str(tmp_path)]) == 2 and "did not write" in capsys.readouterr().err


def logged_run(folder, lr, scores):
    (folder / "samples").mkdir(parents=True)
    rows = [{"step": step, SCORE: score, "reward/format/mean": lr} for step, score in enumerate(scores, 1)]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    config = f"{{actor: {{optim: {{lr: {lr}, eps: 0.5}}}}, trainer: {{default_local_dir: {folder}}}}}"
    (folder / "config.yaml").write_text(config)
    return folder


@pytest.mark.quick
def test_runs_are_compared_by_the_keys_that_differ_and_a_group_shows_its_advantages(tmp_path):
    first = logged_run(tmp_path / "a/run", 0.125, [0, 1])
    second = logged_run(tmp_path / "<b>/run", 0.25, [0, 0.5, 0.75])
    answers = [(0, "worse", -0.7), (1, "alone", 0), (0, "<i>better</i>", 0.7)]
    samples = [dict(step=2, group=group, question="Q", output=text, advantage=gain) for group, text, gain in answers]
    (first / "samples/train_latest.jsonl").write_text("".join(json.dumps(sample) + "\n" for sample in samples))
    assert main(["report", str(first), str(second), f"{first}/"]) == 0
    html = (first / "comparison.html").read_text()
    text = " ".join(Page(html).text.split())
    assert "2 runs" in text and "Parts of the reward" in text and not (first / "report.html").exists()
    assert text.partition("Keys that differ")[2].startswith(" Keya/run<b>/run actor.optim.lr0.1250.25 Curves")
    groups = [Page(group).text.split() for group in html.split('<div class="group">')[1:]]
    assert [word for word in groups[0] if word[-1] in "7>e" and word not in ("advantage", "score")] == [
        *("0.7", "<i>better</i>", "-0.7", "worse")
    ]
    assert "alone" in groups[1]
