from pathlib import Path

import pytest

from megaflow.config.reference import reference

pytestmark = pytest.mark.quick


def test_the_page_of_keys_is_current():
    page = Path(__file__).parents[2] / "docs/keys.md"
    assert page.read_text() == reference(), "run: python -m megaflow.config.reference > docs/keys.md"
