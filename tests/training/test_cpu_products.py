"""A machine takes only one of the two libraries, so these tests choose each in turn."""

import pytest
import torch

from megaflow.cpu import products


@pytest.fixture(params=["MKL", "oneDNN"], autouse=True)
def library(request, monkeypatch):
    monkeypatch.setattr(products, "_HAS_AVX512", request.param == "oneDNN")
    monkeypatch.setattr(products, "_BLOCK_ELEMENTS", 40)
    torch.manual_seed(0)


@pytest.mark.parametrize("tokens", [0, 1, 13])
def test_a_weights_gradient_is_added_to_what_is_there(tokens):
    total = torch.randn(23, 8)
    grad_outputs = torch.randn(tokens, 23)
    inputs = torch.randn(tokens, 8)
    expected = total.double() + grad_outputs.double().T @ inputs.double()
    products.accumulate_product(total, grad_outputs.T, inputs)
    torch.testing.assert_close(total, expected.float())


@pytest.mark.parametrize("tokens", [0, 1, 13])
def test_plain_and_packed_weights_give_the_exact_product(tokens):
    inputs = torch.randn(tokens, 1, 8)
    weight = torch.randn(23, 8)
    bias = torch.randn(23)
    expected = (inputs.double() @ weight.double().T + bias).float()
    torch.testing.assert_close(products.linear(inputs, weight, bias), expected)
    torch.testing.assert_close(products.product(inputs, weight.T.contiguous()) + bias, expected)
    torch.testing.assert_close(products.PackedWeights().linear(inputs, weight, bias), expected)
