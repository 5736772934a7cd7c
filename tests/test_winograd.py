import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from vqtok.nn.blocks import Conv
from vqtok.nn.winograd import winograd_conv, winograd_is_faster


@settings(max_examples=20)
@given(st.integers(1, 3), st.integers(1, 4), st.integers(1, 4), st.integers(1, 70))
def test_it_gives_the_values_and_gradients_of_a_direct_convolution(count, down, across, width):
    torch.manual_seed(0)
    conv = Conv(64, width, 3)
    conv.initialise(torch.Generator().manual_seed(0))
    features = torch.randn(count, 64, 4 * down + 2, 4 * across + 2, requires_grad=True)
    upstream = torch.randn(count, width, 4 * down, 4 * across)
    assert winograd_is_faster(features)

    def results(training):
        output = winograd_conv(features, conv.weight, conv.bias) if training else conv(features)
        return output, *torch.autograd.grad(output, [features, *conv.parameters()], upstream)

    for fast, direct in zip(results(True), results(False), strict=True):
        assert (fast - direct).abs().max() <= 1e-4 * direct.abs().max()


def test_encoding_and_decoding_convolve_directly(f8, monkeypatch):
    monkeypatch.delattr("vqtok.nn.blocks.winograd_conv")
    assert f8.decode(f8.encode(np.zeros((64, 64, 3), np.uint8))).size == (64, 64)
