import pytest

from megaflow.tracking.gpus import peak_flops

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(
    ("name", "tflops"),
    [
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H200", 989),
        ("NVIDIA GH200 480GB", 989),
        ("NVIDIA H20", 148),
        ("NVIDIA A100-SXM4-80GB", 312),
        ("NVIDIA A40", 150),
        ("NVIDIA L40S", 362),
    ],
)
def test_a_card_gets_its_own_peak(name, tflops):
    assert peak_flops(name) == tflops * 1e12


@pytest.mark.parametrize("name", ["Tesla T4", "NVIDIA RTX A4000", "NVIDIA RTX A1000", "NVIDIA H100 80GB MIG 1g.10gb"])
def test_a_card_with_a_similar_name_gets_none(name):
    assert peak_flops(name) is None
