"""Writes down each line of megaflow that a process executes, for benchmarks/cuda_coverage.py.

coverage.py saves its data at exit, but Ray's workers, SGLang's schedulers and the tests' ranks all end by a kill. So
this appends each line to a file the first time that it runs.
"""

import os
import sys

_PACKAGE = os.path.join(os.path.dirname(os.path.dirname(os.path.dirname(__file__))), "megaflow", "")


def record(folder):
    path = os.path.join(folder, "gpu" if "NULL_GPU_MODE" in os.environ else "cpu")

    def on_line(code, line):
        if code.co_filename.startswith(_PACKAGE):
            with open(path, "a") as file:
                file.write(f"{code.co_filename}:{line}\n")
        return sys.monitoring.DISABLE

    tool = sys.monitoring.COVERAGE_ID
    sys.monitoring.use_tool_id(tool, "megaflow")
    sys.monitoring.register_callback(tool, sys.monitoring.events.LINE, on_line)
    sys.monitoring.set_events(tool, sys.monitoring.events.LINE)
