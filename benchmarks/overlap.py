"""The quickstart one step off policy, with a core for each pool.

Run `.venv/bin/python benchmarks/overlap.py [key=value ...]`.
"""

import sys
from statistics import fmean

from runs import train

ACCURACY = "val-core/addition/acc/mean@1"

if __name__ == "__main__":
    before, *steps = train("algorithm.one_step_off_policy=true", "placement.pools={actor:1,rollout:1}", *sys.argv[1:])
    # The first step samples two batches, and the last none.
    step, sampling, training = (
        fmean(row[f"timing_s/{n}"] for row in steps[1:-1]) for n in ("step", "gen", "update_actor")
    )
    print(
        f"a step takes {step:.2f} s, sampling {sampling:.2f} s and training {training:.2f} s: "
        f"{step / max(sampling, training):.2f} times the longer, {step / (sampling + training):.2f} times their sum\n"
        f"accuracy {before[ACCURACY]:.3f} -> {steps[-1][ACCURACY]:.3f}"
    )
