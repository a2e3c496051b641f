"""The parts of `launch/gpu.sh`, in the order of their priority."""

import re
import sys
from pathlib import Path

from gpu_box import ROOT
from gpu_box.loops import all_loops
from gpu_box.schedule import Part

ENGINE_MODELS = ("dense", "8b", "moe")
VERL_WORKLOADS = ("short", "long", "135m", "agent")
_GPU_MARK = re.compile(r"^(@|pytestmark = .*)pytest\.mark\.gpu\b", re.MULTILINE)


def gpu_test_files() -> list[Path]:
    """Return the files of GPU tests, the engine's first. Those in tests/emulated are about the null GPU itself."""
    marked = [path for path in ROOT.glob("tests/**/test_*.py") if _GPU_MARK.search(path.read_text())]
    files = [path.relative_to(ROOT) for path in marked if path.parent.name != "emulated"]
    return sorted(files, key=lambda path: (path.parent.name != "training", path))


def all_parts(is_small: bool) -> list[Part]:
    size = ["--small"] if is_small else []
    parts = []
    for path in gpu_test_files():
        topic = re.sub("^test(_gpu)?", "", path.stem)
        name = f"tests-{path.parent.name}{topic}".replace("_", "-")
        options = ["-m", "gpu", "-v", "-p", "gpu_box.pytest_plugin", "-p", "no:cacheprovider"]
        parts.append(Part(name, f"The tests in {path}", [sys.executable, "-m", "pytest", str(path), *options, *size]))
    for name, loop in all_loops(is_small).items():
        parts.append(Part(name, loop.about, [sys.executable, "-m", "gpu_box.loops", name, *size], loop.is_timed))
    for model in ENGINE_MODELS:
        command = [sys.executable, "benchmarks/gpu_engine.py", f"--models={model}", *size]
        if is_small:
            command.append("--steps=1")
        about = f"The training engine's speed beside transformers and Liger, on the model `{model}`"
        parts.append(Part(f"engine-{model}", about, command, True, r"^.*(?:as fast|tokens/s|ran out of|left out).*"))
    for workload in VERL_WORKLOADS:
        command = [sys.executable, "benchmarks/versus_verl.py", workload, *size]
        if is_small:
            command.append("--steps=1")
        parts.append(
            Part(f"verl-{workload}", f"A step's seconds beside verl's, on the work `{workload}`", command, True)
        )
    command = [sys.executable, "benchmarks/gpu_rates.py", *size]
    parts.append(Part("rates", "The card's rates for products and copies", command, True, r"^.*/s$"))
    return parts
