"""Plan the weight sync of three large models on 1,024 ranks: `.venv/bin/python -m benchmarks.plan_at_scale`."""

import time

from megaflow.weights.plan import Plan
from tests.weights.shapes import BUCKET, LARGE_SYNCS

print(f"{'':<52}{'plan':>7}{'a rank':>8}{'rounds':>8}{'GB a receiver':>15}{'busiest sender / mean':>23}")
for name, (shape, trainer, engine, shared) in LARGE_SYNCS.items():
    spec = shape()
    began = time.perf_counter()
    plan = Plan(spec, trainer, engine, shared, BUCKET)
    sent, received = plan.traffic()
    planned = time.perf_counter()
    plan.sends(0), plan.receives(0)
    print(
        f"{name:<52}{planned - began:>5.1f} s{time.perf_counter() - planned:>6.1f} s{len(plan.rounds):>8}"
        f"{received.max() * 2 / 1e9:>15.1f}{sent.max() / sent.mean():>23.2f}"
    )
