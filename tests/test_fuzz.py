"""Whatever the bytes, our readers either succeed or raise a one-line VqtokError."""

import json
import shutil
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from conftest import TINY, assert_one_line, photo, write_tiny_recipe
from hypothesis import given, settings
from hypothesis import strategies as st

import vqtok
from vqtok.models.file import read_model

fuzz = settings(max_examples=150)
scalars = st.none() | st.booleans() | st.integers() | st.integers(-1, 20) | st.floats() | st.text()
values = scalars | st.lists(scalars, max_size=3) | st.dictionaries(st.text(), scalars, max_size=2)


@contextmanager
def reads_or_refuses():
    try:
        yield
    except vqtok.VqtokError as error:
        assert_one_line(error)


@st.composite
def mutated_bytes(draw, data):
    data = bytearray(data)
    for _ in range(draw(st.integers(1, 4))):
        position = draw(st.integers(0, min(len(data), 4000) - 1))
        data[position] = draw(st.integers(0, 255) | st.sampled_from(b'0129-",[{'))
    return bytes(data[: draw(st.just(len(data)) | st.integers(0, len(data)))])


@st.composite
def mutated_fields(draw, fields):
    if not isinstance(fields, dict | list) or not fields or draw(st.integers(0, 9)) == 0:
        return draw(values)
    copy = fields.copy()
    key = draw(st.sampled_from(sorted(fields) if isinstance(fields, dict) else range(len(fields))))
    copy[key] = draw(mutated_fields(fields[key]))
    return copy


@pytest.fixture(scope="module")
def pack(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("fuzz")
    np.save(folder / "images.npy", np.stack([photo(8, 8, seed) for seed in range(3)]))
    vqtok.encode_files(folder / "images.npy", folder / "pack", model=tiny, pack=True)
    return folder / "pack"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("suffix", [".npy", ".safetensors"])
@fuzz
@given(data=st.data())
def test_token_bytes(tiny, suffix, data):
    path = Path(f"t{suffix}")
    tiny.encode(np.zeros((9, 9), np.uint8)).save(path, force=True)
    path.write_bytes(data.draw(mutated_bytes(path.read_bytes())))
    with reads_or_refuses():
        assert tiny.decode(path).mode == "RGB"


@fuzz
@given(data=st.data())
def test_token_metadata(tiny, data):
    tokens = tiny.encode(np.zeros((9, 9), np.uint8))
    fields = data.draw(mutated_fields(json.loads(tokens.info.to_json())))
    safetensors.numpy.save_file(
        {"tokens": tokens.grid}, "t.safetensors", {"vqtok": json.dumps(fields)}
    )
    with reads_or_refuses():
        assert all(9 <= side <= 12 for side in tiny.decode("t.safetensors").size)


@fuzz
@given(data=st.data())
def test_models(tiny, data):
    if data.draw(st.booleans()):
        Path("m.safetensors").write_bytes(data.draw(mutated_bytes(tiny.path.read_bytes())))
    else:
        fields = data.draw(mutated_fields(json.loads(tiny.info.to_json())))
        weights = read_model(tiny.path).weights
        safetensors.numpy.save_file(weights, "m.safetensors", {"vqtok": json.dumps(fields)})
    pixels = np.arange(64, dtype=np.uint8).reshape(8, 8)
    with reads_or_refuses():
        assert np.array_equal(vqtok.load("m.safetensors").encode(pixels), tiny.encode(pixels))


@fuzz
@given(data=st.data())
def test_packs(pack, data):
    shutil.copytree(pack, "pack", dirs_exist_ok=True)
    index, shard = Path("pack/vqtok-pack.json"), next(Path("pack").glob("shard-*"))
    if data.draw(st.booleans()):
        index.write_text(json.dumps(data.draw(mutated_fields(json.loads(index.read_text())))))
    else:
        shard.write_bytes(data.draw(mutated_bytes(shard.read_bytes())))
    with reads_or_refuses():
        dataset = vqtok.TokenDataset("pack")
        assert all(dataset[i]["tokens"].max() < 32 for i in range(len(dataset)))


@fuzz
@given(data=st.data())
def test_recipes(data):
    path = write_tiny_recipe(Path("r.toml"))
    path.write_bytes(data.draw(mutated_bytes(path.read_bytes())))
    with reads_or_refuses():
        assert vqtok.Recipe.read(path).resolved().architecture().stride in (4, 8, 16)
    key = data.draw(st.sampled_from(sorted(vqtok.Recipe.model_fields)))
    with reads_or_refuses():
        assert vqtok.Recipe.of({**TINY, key: data.draw(values)}).resolved().learning_rate > 0
