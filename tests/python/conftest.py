import pytest

from tests.support.runs import returning_shells


@pytest.fixture
def warm(shells):
    """Clusters and runs of this test get workers that have imported their engines already."""
    with returning_shells(shells):
        yield
