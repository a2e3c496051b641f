"""Rules of the package's structure that import-linter cannot hold."""

import ast
from collections import Counter
from pathlib import Path

import megaflow
from megaflow.preflight.flow import BUILT_IN

PACKAGE = Path(megaflow.__file__).parent


def nodes(kind, path):
    return [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, kind)]


def test_no_class_name_is_used_twice():
    names = Counter(node.name for path in PACKAGE.rglob("*.py") for node in nodes(ast.ClassDef, path))
    assert not [name for name, count in names.items() if count > 1]


def test_only_its_own_file_and_the_schema_act_on_a_flows_name():
    names = set(BUILT_IN) - {"reward_model"}  # that is also a role, a section and a column
    for path in PACKAGE.rglob("*.py"):
        if path.parent.name != "schema":
            assert {node.value for node in nodes(ast.Constant, path)} & names <= {path.stem}, path
