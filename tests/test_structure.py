"""Rules of the package's structure that import-linter cannot hold."""

import ast
from pathlib import Path

import pytest

import megaflow
from megaflow.preflight.flow import BUILT_IN

pytestmark = pytest.mark.quick

PACKAGE = Path(megaflow.__file__).parent


def nodes(kind, path):
    return [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, kind)]


def test_no_test_module_is_imported_by_another():
    for path in Path(__file__).parent.rglob("*.py"):
        for node in nodes(ast.ImportFrom, path):
            names = [*(node.module or "").split("."), *(alias.name for alias in node.names)]
            assert not any(name.startswith("test_") for name in names), f"{path}: move what it needs to a support.py"


def test_only_its_own_file_and_the_schema_act_on_a_flows_name():
    names = set(BUILT_IN) - {"reward_model"}  # that is also a role, a section and a column
    for path in PACKAGE.rglob("*.py"):
        if path.parent.name != "schema":
            assert {node.value for node in nodes(ast.Constant, path)} & names <= {path.stem}, path
