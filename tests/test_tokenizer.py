import numpy as np
import pytest
import torch
from conftest import PHOTO, photo
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import vqtok
from vqtok.models.autoencoder import to_levels, to_unit_range

MODELS = ["f4", "f8", "f16", "f8-v1"]


@given(
    width=st.integers(1, 70),
    height=st.integers(1, 70),
    suffix=st.sampled_from([".npy", ".safetensors"]),
)
def test_any_size_round_trips_through_a_file(f8, width, height, suffix):
    tokens = f8.encode(photo(width, height))
    assert tokens.grid.shape == (-(-height // 8), -(-width // 8))
    assert tokens.grid.dtype == np.int64
    tokens.save(f"t{suffix}", force=True)
    loaded = vqtok.load_tokens(f"t{suffix}")
    assert loaded.info == tokens.info
    assert np.array_equal(loaded.grid, tokens.grid)
    assert f8.decode(loaded).size == (width, height)


def test_path_pil_image_and_array_agree(f8):
    grids = [f8.encode(x).grid for x in (PHOTO, Image.open(PHOTO), np.asarray(Image.open(PHOTO)))]
    assert np.array_equal(grids[0], grids[1])
    assert np.array_equal(grids[0], grids[2])


def test_saved_indices_decode_to_the_forward_pass(f8):
    pixels = photo(64, 40)
    f8.encode(pixels).save("t.npy")
    decoded, quantized = f8.network(to_unit_range(torch.from_numpy(pixels[None])), f8.realism)
    assert np.array_equal(np.load("t.npy", mmap_mode="r"), quantized.indices[0])
    assert np.array_equal(vqtok.load(f8, precision="fp32").decode("t.npy"), to_levels(decoded)[0])


@pytest.mark.parametrize("model", MODELS)
def test_tiles_leave_no_seams(model):
    tokenizer = vqtok.load(model, "cpu", precision="fp32")
    pixels = photo(333, 301)
    whole = tokenizer.encode(pixels)
    picture = np.asarray(tokenizer.decode(whole), int)
    tokenizer.tile_size = 96
    assert (tokenizer.encode(pixels).grid != whole.grid).sum() <= 1
    assert np.abs(np.asarray(tokenizer.decode(whole)) - picture).max() <= 1


@pytest.mark.parametrize("model", MODELS)
def test_halos_cover_the_receptive_field(model):
    network = vqtok.load(model, "cpu").network
    stride, side, middle = network.config.stride, 41, 20
    cell = slice(middle * stride, (middle + 1) * stride)
    pixels = torch.randn(1, 3, side * stride, side * stride, requires_grad=True)
    network.encoder(pixels)[0, middle, middle].sum().backward()
    reached = pixels.grad.abs().sum((0, 1)).nonzero() // stride
    assert (reached - middle).abs().max() <= network.encoder.halo
    codes = torch.randn(1, side, side, network.config.latent_dim, requires_grad=True)
    network.decoder(codes)[..., cell, cell].sum().backward()
    assert (codes.grad[0].abs().sum(-1).nonzero() - middle).abs().max() <= network.decoder.halo


def test_batches_equal_single_images(f8):
    images = np.stack([photo(50, 30, seed) for seed in range(5)])
    pixels = torch.from_numpy(images).permute(0, 3, 1, 2)
    grids = f8.encode_batch(pixels)
    assert grids.dtype == torch.int64
    assert np.array_equal(grids, [f8.encode(image).grid for image in images])
    assert f8.encode_batch(pixels / 127.5 - 1, value_range=(-1, 1)).equal(grids)
    with torch.autocast("cpu", torch.bfloat16):
        assert f8.encode_batch(pixels).equal(grids)
    decoded = f8.decode_batch(grids)
    assert decoded.shape == (5, 3, 32, 56)
    assert (
        np.abs(decoded[2].permute(1, 2, 0).numpy() - np.array(f8.decode(grids[2]), int)).max() <= 1
    )


def test_ambiguous_tensors_are_refused(f8):
    with pytest.raises(vqtok.UsageError, match="value_range"):
        f8.encode_batch(torch.rand(1, 3, 8, 8))
    with pytest.raises(vqtok.VqtokError, match="outside"):
        f8.encode_batch(torch.rand(1, 3, 8, 8) - 1, value_range=(0, 1))
    with pytest.raises(vqtok.UsageError, match="permute"):
        f8.encode_batch(torch.zeros(1, 8, 8, 3, dtype=torch.uint8))
    with pytest.raises(vqtok.VqtokError, match="holds -1"):
        f8.decode_batch(torch.full((1, 2, 2), -1))


def test_tokens_of_another_model_are_refused(f8, tiny_run):
    with pytest.raises(vqtok.VqtokError, match=r"tiny .* not f8-v2"):
        f8.decode(vqtok.load(tiny_run).encode(photo()))


def test_loading_leaves_the_random_state_alone():
    before = torch.get_rng_state()
    vqtok.load("f8")
    assert torch.get_rng_state().equal(before)
