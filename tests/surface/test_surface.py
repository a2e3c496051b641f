"""A program written against a release keeps working. `released.json` changes only with an upgrade step."""

import json
from pathlib import Path

import pytest

from tests.surface import today

pytestmark = pytest.mark.quick

RELEASED = json.loads(Path(__file__).with_name("released.json").read_text())


@pytest.mark.parametrize(("part", "read"), [("flags", today.flags), ("keys", today.keys)])
def test_each_released_flag_and_key_has_its_default_and_choices(part, read):
    present = read()
    assert {name: present.get(name) for name in RELEASED[part]} == RELEASED[part]


def test_each_released_call_takes_its_arguments_and_needs_no_others():
    present = today.python_names()
    for name, text in RELEASED["python"].items():
        released = text.split(", ") if text else []
        assert present[name][: len(released)] == released, name
        added = present[name][len(released) :]
        assert all("=" in parameter or parameter.startswith("*") for parameter in added), name
