import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from vqtok.nn import CodeSearch, nearest_codes, search


def brute_force(latents, codebook):
    differences = latents.double().numpy()[:, None] - codebook.double().numpy()
    return torch.from_numpy(np.square(differences).sum(-1).argmin(1))


@pytest.mark.parametrize("prune", [True, False])
@given(
    size=st.integers(1, 3000),
    dim=st.integers(1, 12),
    scale=st.sampled_from([1e-5, 1.0, 1e4]),
    offset=st.sampled_from([0.0, 100.0]),
    seed=st.integers(0, 1000),
)
def test_equals_brute_force(prune, size, dim, scale, offset, seed):
    torch.manual_seed(seed)
    codebook, latents = torch.randn(size, dim) * scale + offset, torch.randn(90, dim) + offset
    assert CodeSearch(codebook, prune=prune)(latents).equal(brute_force(latents, codebook))


@pytest.mark.parametrize("prune", [True, False])
def test_near_ties_that_the_expanded_distance_misorders(prune):
    codebook = torch.randn(2048, 8) + 30
    latents = (codebook + codebook[torch.cdist(codebook, codebook).argsort(1)[:, 1]]) / 2
    expanded = (codebook.square().sum(1) - 2 * latents @ codebook.T).argmin(1)
    exact = brute_force(latents, codebook)
    assert not expanded.equal(exact)
    assert CodeSearch(codebook, prune=prune)(latents).equal(exact)


@pytest.mark.parametrize("prune", [True, False])
def test_ties_go_to_the_lowest_index_for_any_chunk_size(prune, monkeypatch):
    codebook = torch.randint(-2, 3, (2000, 3)).float()
    latents = torch.randint(-4, 5, (300, 3)) / 2
    monkeypatch.setattr(search, "_PRUNED_CHUNK_VALUES", 256 * 7)
    monkeypatch.setattr(search, "_DENSE_CHUNK_SCORES", 2000 * 7)
    monkeypatch.setattr(search, "_MOST_PENDING_CANDIDATES", 5)
    assert CodeSearch(codebook, prune=prune)(latents).equal(brute_force(latents, codebook))


def test_stays_exact_when_the_host_program_lowers_precision():
    codebook, latents = torch.randn(4096, 8), torch.randn(500, 8)
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast("cpu", torch.bfloat16):
            found = nearest_codes(latents, codebook)
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")
    assert found.equal(brute_force(latents, codebook))
