import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from vqtok.nn import CodeSearch, nearest_codes, search
from vqtok.nn.lookup import plain_lookup


def brute_force(latents, codebook):
    differences = latents.double().numpy()[:, None] - codebook.double().numpy()
    return torch.from_numpy(np.square(differences).sum(-1).argmin(1))


@given(
    size=st.integers(1, 3000),
    dim=st.integers(1, 24),
    scale=st.sampled_from([1e-5, 1.0, 1e4]),
    offset=st.sampled_from([0.0, 100.0]),
    seed=st.integers(0, 1000),
)
def test_equals_brute_force(size, dim, scale, offset, seed):
    torch.manual_seed(seed)
    codebook, latents = torch.randn(size, dim) * scale + offset, torch.randn(90, dim) + offset
    assert CodeSearch(codebook)(latents).equal(brute_force(latents, codebook))


def test_near_ties_that_the_expanded_distance_misorders():
    codebook = torch.randn(2048, 8) + 30
    latents = (codebook + codebook[torch.cdist(codebook, codebook).argsort(1)[:, 1]]) / 2
    expanded = (codebook.square().sum(1) - 2 * latents @ codebook.T).argmin(1)
    exact = brute_force(latents, codebook)
    assert not expanded.equal(exact)
    assert CodeSearch(codebook)(latents).equal(exact)


def test_ties_go_to_the_lowest_index_for_any_chunk_size(monkeypatch):
    codebook = torch.randint(-2, 3, (2000, 3)).float()
    latents = torch.randint(-4, 5, (300, 3)) / 2
    monkeypatch.setattr(search, "_CHUNK_VALUES", 256 * 7)
    monkeypatch.setattr(search, "_MOST_PENDING_CANDIDATES", 5)
    assert CodeSearch(codebook)(latents).equal(brute_force(latents, codebook))


def test_stays_exact_when_the_host_program_lowers_precision():
    codebook, latents = torch.randn(4096, 8), torch.randn(500, 8)
    torch.backends.mkldnn.matmul.fp32_precision = "bf16"
    try:
        with torch.autocast("cpu", torch.bfloat16):
            found = nearest_codes(latents, codebook)
        assert torch.backends.mkldnn.matmul.fp32_precision == "bf16"
    finally:
        torch.backends.mkldnn.matmul.fp32_precision = "none"
    assert found.equal(brute_force(latents, codebook))


@given(size=st.integers(1, 3000), dim=st.integers(1, 12), seed=st.integers(0, 1000))
def test_the_plain_lookup_misses_only_near_ties(size, dim, seed):
    torch.manual_seed(seed)
    codebook, latents = torch.randn(size, dim), torch.randn(90, dim)
    found, exact = plain_lookup(latents, codebook), brute_force(latents, codebook)
    distances = [(codebook[indices] - latents).square().sum(1) for indices in (found, exact)]
    torch.testing.assert_close(*distances, atol=1e-5, rtol=0)


KERNEL_CHECK = """
import sys, torch
from vqtok.nn import CodeSearch
from vqtok.nn.kernel import fused_lookup
torch.manual_seed(0)
for count, size, dim in ((1, 2, 1), (300, 37, 9), (129, 256, 12)):
    for latents, codebook in (
        (torch.randn(count, dim), torch.randn(size, dim)),
        (torch.randint(-4, 5, (count, dim)) / 2, torch.randint(-1, 2, (size, dim)).float()),
    ):
        found = fused_lookup(latents.to(sys.argv[1]), codebook.to(sys.argv[1]))
        assert found.cpu().equal(CodeSearch(codebook)(latents))
"""


@pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_the_kernel_equals_the_exact_search_and_breaks_ties_alike(device, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", str(int(device == "cpu")))
    done = subprocess.run(
        [sys.executable, "-c", KERNEL_CHECK, device], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
