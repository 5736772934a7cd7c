"""Other programs' tokenizers: imported, fetched by name, or wrapped."""

import argparse
import hashlib
import json
import os
import shlex
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import families
import numpy as np
import pyarrow.parquet
import pytest
import torch
from conftest import command, contents, photo, pictures_at, save_photo, write_files
from PIL import Image
from safetensors.torch import save_file

import vqtok
from vqtok.models import probe
from vqtok.nn import vqgan

LAYOUTS = {
    "llamagen": None,
    "janus": None,
    "janus in transformers": None,
    "taming": "taming",
    "ldm": "ldm",
    "chameleon": "chameleon",
    "ibq": "ibq",
    "diffusers": "diffusers",
    "movq": "diffusers",
    "amused": "amused",
    "maskgit": None,
    "open-magvit2": None,
    "showo": None,
}
MINE = """
import torch, vqtok

class Grey(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.levels = torch.nn.Parameter(torch.linspace(-1, 1, 16))

    def encode(self, pixels):
        assert not self.training
        means = torch.nn.functional.avg_pool2d(pixels, 2).mean(1)
        return (means[..., None] - self.levels).abs().argmin(-1)

    def decode(self, grids):
        pixels = self.levels[grids][:, None].expand(-1, 3, -1, -1)
        return torch.nn.functional.interpolate(pixels, scale_factor=2)

def make():
    return vqtok.wrap(Grey(), stride=2, codebook_size=16, name="mine:make")
"""


def imported(state, name="model", **options):
    torch.save(state, "checkpoint.pt")
    return vqtok.import_model("checkpoint.pt", f"{name}.safetensors", force=True, **options)


def assert_same(tokenizer, original, picture):
    expected, is_clear = original.encode(picture)
    assert len(np.unique(expected)) > 3
    assert (tokenizer.encode(picture).grid == expected)[is_clear].all()
    assert abs(np.asarray(tokenizer.decode(expected)) - original.decode(expected)).max() <= 1


@pytest.fixture
def llamagen():
    return imported({"model": families.original("llamagen").state}).output


@pytest.fixture
def mine(monkeypatch):
    Path("mine.py").write_text(MINE)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    yield "mine:make"
    sys.modules.pop("mine", None)


@pytest.fixture
def grey():
    exec(MINE, scope := {})
    return scope["Grey"]()


@pytest.fixture(autouse=True)
def _small_photo(monkeypatch):
    """The whole one would take most of these tests' time."""
    monkeypatch.setattr(probe, "photo", lambda side=16, whole=probe.photo: whole(side))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_family_gives_its_own_tokens_and_pixels(layout, monkeypatch):
    original = families.original(layout)
    tokenizer = vqtok.load(imported(original.state, family=LAYOUTS[layout]).output)
    assert_same(tokenizer, original, photo(40, 28))
    monkeypatch.setattr(vqgan, "_BAND_VALUES", 3000)
    assert_same(tokenizer, original, photo(28, 44, seed=1))


@pytest.mark.parametrize("safe", [True, False])
def test_a_folder_that_diffusers_saved(cli, safe):
    model = families.vq_model(norm_num_groups=8)
    model.save_pretrained("my pipeline/vqvae", safe_serialization=safe)
    save_photo("a.png")
    advice = cli.refuses("encode", "a.png", "-m", "my pipeline/vqvae")
    line = shlex.split(advice.partition(": vqtok ")[2])
    assert "--family diffusers or --family amused" in cli.refuses(*line, status=2)
    status, out, err = cli(*line, "--family", "diffusers")
    assert (status, "PSNR" in out, "--family amused" in err) == (0, True, True)
    assert_same(vqtok.load("imported.safetensors"), families.of_diffusers(model), photo(32, 24))


def test_what_changes_tokens_is_in_the_fingerprint():
    def fingerprint(layout, family):
        return imported(families.original(layout).state, family=family).fingerprint

    assert fingerprint("taming", "taming") == fingerprint("taming", "chameleon")
    assert fingerprint("taming", "taming") != fingerprint("taming", "ibq")
    assert fingerprint("amused", "amused") != fingerprint("amused", "diffusers")


def test_either_set_of_weights_can_be_taken():
    plain, averaged = (families.original("ibq", seed) for seed in (0, 1))
    both = plain.state | {"model_ema." + k.replace(".", ""): v for k, v in averaged.state.items()}
    for choice, original in ((None, averaged), ("plain", plain)):
        result = imported({"state_dict": both}, family="ibq", weights=choice)
        assert result.weights == (choice or "ema")
        assert_same(vqtok.load(result.output), original, photo(24, 24))


def test_leftovers_are_dropped_and_nothing_is_run():
    class Callback:
        def __reduce__(self):
            return open, ("ran", "w")

    state = families.original("taming").state | {"loss.logvar": torch.zeros(())}
    extras = {"args": argparse.Namespace(lr=1), "callbacks": {argparse.Action: Callback()}}
    assert imported({"state_dict": state, **extras}, family="taming").dropped == 1
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda s: s.pop("decoder.mid.1.q.bias"), "q.bias is missing"),
        (lambda s: s.pop("encoder.conv_blocks.0.res.0.conv1.bias"), "conv1.bias is missing"),
        (lambda s: s.update({"encoder.extra": torch.ones(1)}), "has no encoder.extra"),
        (lambda s: s.pop("quantize.embedding.weight"), "without a codebook"),
        (lambda s: s["quant_conv.bias"].fill_(torch.nan), "not finite"),
        (lambda s: s.update({"quantize.quant_resi.0": torch.ones(1)}), "VAR"),
        (lambda s: (s.clear(), s.update({"lm_head.weight": torch.ones(1)})), "language model"),
    ],
)
def test_the_load_is_strict(cli, change, cause):
    change(state := families.original("llamagen").state)
    save_file({key: values.contiguous() for key, values in state.items()}, "theirs.safetensors")
    assert cause in cli.refuses("import", "theirs.safetensors", "-o", "ours.safetensors")


def test_a_damaged_or_raw_checkpoint_gets_one_line(cli, llamagen):
    save_photo("a.png")
    assert "vqtok import checkpoint.pt" in cli.refuses("encode", "a.png", "-m", "checkpoint.pt")
    Path("cut.pt").write_bytes(Path("checkpoint.pt").read_bytes()[:5000])
    for source, cause in (("cut.pt", "truncated"), ("a.png", ".png"), (llamagen, "with -m")):
        assert cause in cli.refuses("import", source, "-o", "new.safetensors")


def test_pictures_run_whole_up_to_a_limit(cli, llamagen):
    tokenizer, picture = vqtok.load(llamagen), photo(41, 30)
    whole = tokenizer.encode(picture)
    tokenizer.tile_size = 16
    assert np.array_equal(tokenizer.encode(picture).grid, whole.grid)
    assert tokenizer.decode(whole).size == (41, 30)
    Image.new("1", (2049, 2048)).save("large.png")
    assert "--size" in cli.refuses("encode", "large.png", "-m", llamagen)
    assert cli.json("encode", "large.png", "-m", llamagen, "--size", 16)["filter"] == "adm"
    np.save("grid.npy", np.zeros((513, 512), "u2"))
    assert "whole" in cli.refuses("decode", "grid.npy", "-m", llamagen)


def test_an_output_never_mixes_precisions(cli, llamagen):
    save_photo("photos/0.png")
    line = ("encode", "photos", "-m", llamagen, "--pack", "-o")
    cli.ok(*line, "exact")
    cli.ok(*line, "fast", "--precision", "bf16")
    assert cli.json("info", "fast")["preprocessing"] == {"precision": "bf16"}
    assert "--precision bf16, not fp32" in cli.refuses(*line, "fast")
    with pytest.raises(vqtok.VqtokError, match="fp32, not bf16"):
        model = vqtok.load(llamagen, precision="bf16")
        vqtok.encode_files("photos", "exact", pack=True, model=model)
    exact, fast = (vqtok.TokenDataset(pack)[0]["tokens"] for pack in ("exact", "fast"))
    assert (exact == fast).float().mean() > 0.7


@pytest.mark.parametrize("kind", ["llamagen", "mine"])
def test_a_pack_goes_through_every_command(cli, request, kind):
    model = request.getfixturevalue(kind)
    named = ("-m", model) if kind == "mine" else ()
    write_files("photos", pictures_at("0.png", "1.png"))
    cli.ok("encode", "photos", "-o", "pack", "--pack", "-m", model)
    write_files("photos", pictures_at("2.png"))
    Path("model.safetensors").unlink(missing_ok=True)
    assert cli.json("encode", "photos", "-o", "pack", "--pack", *named)["encoded"] == 1
    assert cli.json("decode", "pack", "-o", "out", *named)["decoded"] == 3
    assert len(vqtok.TokenDataset("pack")) == 3
    assert cli.json("stats", "pack", *named)["codes_used"] > 1
    cli.ok("export", "pack", "-o", "pack.parquet")
    assert pyarrow.parquet.read_table("pack.parquet").num_rows == 3
    model = model if named else "pack"
    figures = cli.json("stats", "photos", "-m", model, "--report", "report.html")
    assert figures["bits_per_pixel"] == (1 if named else 6 / 16)
    for line in (
        ("decode", "pack", "-o", "other", "--realism", 1, *named),
        ("train", "photos", "-o", "run", "--from", model),
        ("export", "pack/model.safetensors" if model == "pack" else model, "-o", "onnx/"),
    ):
        cli.refuses(*line, status=2)


def test_code_is_never_imported_because_tokens_name_it(cli, mine):
    save_photo("a.png")
    cli.ok("encode", "a.png", "-m", mine)
    del sys.modules["mine"]
    assert "-m" in cli.refuses("decode", "a.npy")
    assert "mine" not in sys.modules
    assert "ModuleNotFoundError" in cli.refuses("decode", "a.npy", "-m", "absent:make")
    assert "vqtok.wrap" in cli.refuses("decode", "a.npy", "-m", "mine:Grey", status=2)


def test_a_wrapped_module_stays_its_owners(grey):
    tokenizer = vqtok.wrap(grey, stride=2, codebook_size=16)
    tokens = tokenizer.encode(save_photo("a.png", 15, 9))
    assert (tokens.grid.shape, tokenizer.decode(tokens).size) == ((5, 8), (15, 9))
    assert vqtok.measure("a.png", models=[tokenizer, "f16"]).by_model()[0]["psnr"] > 10
    assert grey.training and grey.levels.requires_grad
    grey.levels.data[3] += 0.01
    with pytest.raises(vqtok.VqtokError, match="was made with"):
        tokenizer.decode(tokens)


@pytest.mark.parametrize(
    ("stride", "size", "cause"), [(4, 16, "the stride"), (2, 2, "codebook_size"), (0, 16, "stride")]
)
def test_a_wrong_claim_about_a_module_is_refused(grey, stride, size, cause):
    with pytest.raises(vqtok.VqtokError, match=cause):
        vqtok.wrap(grey, stride=stride, codebook_size=size).encode(photo())


@pytest.fixture
def hub():
    """Runs vqtok against a mock of the Hub, which serves the files in `hub.files`."""

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            data = run.files.get(self.path)
            self.send_response(404 if data is None else 200)
            self.send_header("X-Repo-Commit", "a" * 40)
            self.send_header("Content-Length", len(data or b""))
            if data is None:
                self.send_header("X-Error-Code", "EntryNotFound")
            else:
                self.send_header("ETag", hashlib.sha256(data).hexdigest())
            self.end_headers()
            return data or b""

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    def run(*arguments):
        settings = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HUB_OFFLINE": "0"}
        settings |= {"HF_HOME": os.path.abspath("hf"), "NO_PROXY": "127.0.0.1"}
        return subprocess.run(
            command(*arguments), env=os.environ | settings, capture_output=True, text=True
        )

    run.files = {}
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield run
        server.shutdown()


def test_a_name_is_fetched_once(cli, hub, llamagen, monkeypatch):
    save_photo("photos/a.png")
    line = ("encode", "photos", "-o", "pack", "--pack", "-m", "llamagen-f16")
    assert hub(*line).stderr.count("error:") == 1
    hub.files["/FoundationVision/LlamaGen/resolve/main/vq_ds16_c2i.pt"] = Path(
        "checkpoint.pt"
    ).read_bytes()
    first = hub(*line)
    assert (first.returncode, "MIT" in first.stderr, " MB" in first.stderr) == (0, True, True)
    assert "model.safetensors" not in contents("pack")
    assert cli.json("models")["public"][0]["fetched"]
    assert cli.json(*line)["unchanged"] == cli.json("decode", "pack", "-o", "out")["decoded"] == 1
    monkeypatch.setenv("VQTOK_CACHE", "elsewhere")
    assert "-m llamagen-f16" in cli.refuses("decode", "pack", "-o", "other")


def test_a_colleagues_model_on_the_hub(hub, llamagen):
    hub.files["/group/ours/resolve/main/model.safetensors"] = llamagen.read_bytes()
    save_photo("a.png")
    assert json.loads(hub("encode", "a.png", "-m", "hf://group/ours", "--json").stdout)["encoded"]
    assert (
        "vqtok import hf://group/other" in hub("encode", "a.png", "-m", "hf://group/other").stderr
    )


@pytest.mark.cuda
@pytest.mark.parametrize("layout", ["llamagen", "ibq", "movq", "open-magvit2"])
def test_on_cuda(layout):
    original = families.original(layout)
    model = imported(original.state, family=LAYOUTS[layout]).output
    assert_same(vqtok.load(model, "cuda"), original, photo(40, 28))
