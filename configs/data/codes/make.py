"""Write the shipped data of `quickstart_agent`: a question for each of 96 words, with 32 held out.

The rows have no ground truth. Each episode draws the codes anew, so only the tool knows them.
"""

import json
import random
from pathlib import Path

WORDS = """
red blue green black white pink gold gray brown orange purple silver cat dog fish bird horse cow pig sheep
duck lion bear wolf fox mouse frog snake apple bread milk rice corn egg salt sugar tea cake soup lemon
rain snow wind fire stone sand river lake hill tree leaf rose grass moon star sun book pen door wall
roof chair table bed lamp clock cup bowl fork knife shoe hat coat ring car bus train boat road bridge
town farm park shop king queen hand foot eye nose drum bell ball box key map
""".split()
WORKED_EXAMPLE = [
    {"role": "system", "content": "To find a word's code, write lookup(word)."},
    {"role": "user", "content": "Code of sky?"},
    {"role": "assistant", "content": "lookup(sky)"},
    {"role": "user", "content": "31"},
    {"role": "assistant", "content": "It is 31."},
]

random.Random(0).shuffle(WORDS)
for name, words in {"test": WORDS[:32], "train": WORDS[32:]}.items():
    rows = [
        {
            "data_source": "codes",
            "prompt": [*WORKED_EXAMPLE, {"role": "user", "content": f"Code of {word}?"}],
            "extra_info": {"word": word},
        }
        for word in words
    ]
    Path(__file__).with_name(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
