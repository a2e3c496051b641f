import pytest

from tests.conftest import asks_for_gpu


@pytest.mark.parametrize("markers", ["gpu", "gpu and not slow", " (gpu)", "not slow and gpu"])
def test_any_way_of_asking_for_the_gpu_tests_leaves_the_gpu_visible(markers):
    assert asks_for_gpu(markers)


@pytest.mark.parametrize("markers", ["", "slow", "not slow and not gpu", "not  gpu"])
def test_other_tests_see_no_gpu(markers):
    assert not asks_for_gpu(markers)
