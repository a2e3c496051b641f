"""What megaflow makes of a GPU host: its cards, its memory, its allocator and its NCCL."""

import json

from tests.emulated.launcher import on_null_gpu
from tests.emulated.support import uuid
from tests.planning.support import on_its_shape


def result_of(script, *arguments, **variables):
    return json.loads(on_null_gpu("python", "-c", script, *arguments, timeout=300, **variables).splitlines()[-1])


_VISIBLE = """
import json, os, sys
from megaflow.tracking.gpus import name_gpus_by_index, survey_gpus

seen = []
for names in sys.argv[1:]:
    os.environ["CUDA_VISIBLE_DEVICES"] = names
    cards = [card.number for card in survey_gpus().cards]
    name_gpus_by_index()
    seen.append([cards, os.environ["CUDA_VISIBLE_DEVICES"]])
print(json.dumps(seen))
"""


def test_only_visible_cards_are_read_and_uuids_become_indices():
    cases = {
        "5,2": [[5, 2], "5,2"],
        f"{uuid(6)},GPU-03": [[6, 3], "6,3"],
        "1,-1,2": [[1], "1,-1,2"],
        "": [[], ""],
        f"{uuid(1)},GPU-absent": [[1], f"{uuid(1)},GPU-absent"],
    }
    assert result_of(_VISIBLE, *cases) == list(cases.values())


_HAND_OVER = """
import json, pickle, subprocess, sys, torch
from megaflow.weights.handover import expand_segments
from megaflow.weights.handover import shared_buffer

expand_segments()
torch.empty(1 << 24, device="cuda")  # leaves a free block of an expandable segment in the cache
inbox, [handle] = shared_buffer(1 << 20, torch.float32, torch.device("cuda"), readers=1)
inbox.fill_(3)
torch.cuda.synchronize()
reader = "import pickle, sys; print(pickle.load(sys.stdin.buffer)().cpu().mean().item())"
seen = float(subprocess.check_output([sys.executable, "-c", reader], input=pickle.dumps(handle)))
later = torch.empty(1 << 26, device="cuda")

def is_expandable(tensor):
    (segment,) = [s for s in torch.cuda.memory_snapshot() if 0 <= tensor.data_ptr() - s["address"] < s["total_size"]]
    return segment["is_expandable"]

print(json.dumps([seen, is_expandable(inbox), is_expandable(later)]))
"""


def test_the_inbox_alone_is_outside_expandable_segments():
    assert result_of(_HAND_OVER) == [3, False, True]


_ALONE = """
import json, os, datetime, torch
from megaflow.weights import link
from megaflow.weights.link import Rendezvous

link._PROBE_TIMEOUT = datetime.timedelta(seconds=1)
meeting = Rendezvous("127.0.0.1")
try:
    link.Link.connect(meeting.url, 1, 2, torch.device("cuda", 0))
except ConnectionError as error:
    print(json.dumps(str(error)), flush=True)
os._exit(0)  # as a worker is ended: NCCL is still waiting
"""


def test_the_probes_deadline_covers_nccls_set_up(tmp_path):
    assert "did not finish in 1 s" in result_of(_ALONE, TMPDIR=str(tmp_path))


_REVIEW = """
import json, sys
from megaflow.config.load import load_config
from megaflow.preflight import review

findings = []
for gib, interval_s in (2000, 1800), (550, 1800), (400, 0), (400, 1800), (100, 0):
    review.host_memory = lambda: gib << 30
    config = load_config(sys.argv[1], [*sys.argv[2:], "trainer.save_freq=-1", f"trainer.save_interval_s={interval_s}"])
    found = review.review(config, is_plan=True)
    findings.append([sum("host memory" in line for line in lines) for lines in (found.faults, found.notes)])
print(json.dumps(findings))
"""


def test_a_node_with_too_little_memory_is_refused_only_for_what_is_certain():
    """The recipe offloads 265 GiB, a save takes 205, and the processes are guessed at 120."""
    layout = [f"{role}.megatron.tensor_model_parallel_size=4" for role in ("actor", "critic", "ref")]
    findings = result_of(_REVIEW, *on_its_shape("ppo_8b"), *layout)
    assert findings == [[0, 0], [0, 1], [0, 1], [1, 0], [1, 0]]
