"""What `launch/gpu.sh` and `launch/pack.sh` run. See docs/gpus.md. It is not in the wheel."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
