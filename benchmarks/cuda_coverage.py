"""List the CUDA-only statements of megaflow that no test executes: `python benchmarks/cuda_coverage.py FOLDER`.

It runs tests on the null GPU and on the CPU, and gathers the executed lines of all their processes in FOLDER. A
statement that never ran counts as CUDA-only if its function ran on the null GPU alone, or if GPUs are named by the
statement, by a condition around it, by its function's name or by its module's docstring.
"""

import argparse
import ast
import os
import re
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import coverage

ROOT = Path(__file__).resolve().parents[1]
GPU_WORDS = re.compile(r"cuda|gpu|nccl|nvml|nvcc|triton|pinned|HAVE_TE|Transformer Engine|deep_?ep", re.IGNORECASE)
# Arguments of pytest. The last are the CPU's tests of code that names GPUs, and runs of the loop to compare with.
TESTS = [
    ["tests/emulated", "-m", "not gpu"],
    ["tests/planning", "tests/tracking", "tests/weights", "tests/rollout/test_cuda.py", "tests/flows/test_setup.py"],
    ["tests/cluster/test_host.py", "tests/cluster/test_toolkit.py", "tests/flows/test_rl.py"],
]


def run_tests(folder: Path) -> None:
    folder.mkdir(parents=True)
    variables = {"EXECUTED_LINES": str(folder), "PYTHONPATH": str(ROOT / "tests/null_gpu/site")}
    for arguments in TESTS:
        subprocess.run([sys.executable, "-m", "pytest", *arguments], cwd=ROOT, env=os.environ | variables, check=True)


def read_lines(record: Path) -> dict[str, set[int]]:
    lines = defaultdict(set)
    for entry in record.read_text().splitlines():
        file, _, line = entry.rpartition(":")
        lines[file].add(int(line))
    return lines


def cuda_only_lines(node: ast.AST, on_gpu: set[int], on_cpu: set[int], is_inside: bool) -> Iterator[int]:
    if isinstance(node, ast.FunctionDef):
        body = set(range(node.body[0].lineno, node.end_lineno + 1))
        is_inside |= bool(GPU_WORDS.search(node.name) or (body & on_gpu and not body & on_cpu))
    elif isinstance(node, ast.If):
        is_inside |= bool(GPU_WORDS.search(ast.unparse(node.test)))
    elif isinstance(node, ast.stmt) and not hasattr(node, "body"):
        is_inside |= bool(GPU_WORDS.search(ast.unparse(node)))
    if is_inside and isinstance(node, ast.stmt | ast.ExceptHandler):
        yield node.lineno
    for child in ast.iter_child_nodes(node):
        yield from cuda_only_lines(child, on_gpu, on_cpu, is_inside)


def report(folder: Path) -> None:
    on_gpu = read_lines(folder / "gpu")
    on_cpu = read_lines(folder / "cpu")
    measurement = coverage.Coverage(data_file=None)
    measurement.get_data().add_lines(on_gpu)
    measurement.get_data().add_lines(on_cpu)
    total = 0
    unexecuted = 0
    for path in sorted(ROOT.glob("megaflow/**/*.py")):
        source = path.read_text()
        module = ast.parse(source)
        is_about_gpus = bool(GPU_WORDS.search(ast.get_docstring(module) or "")) and path.parent.name != "cpu"
        cuda_only = set(cuda_only_lines(module, on_gpu[str(path)], on_cpu[str(path)], is_about_gpus))
        _, statements, _, missing, _ = measurement.analysis2(str(path))
        total += len(cuda_only.intersection(statements))
        for line in sorted(cuda_only.intersection(missing)):
            unexecuted += 1
            print(f"{path.relative_to(ROOT)}:{line}: {source.splitlines()[line - 1].strip()}")
    print(f"{unexecuted} of {total} CUDA-only statements were never executed")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="if it exists, no tests run, and what it holds is reported again")
    folder = parser.parse_args().folder.resolve()
    if not folder.exists():
        run_tests(folder)
    report(folder)


if __name__ == "__main__":
    main()
