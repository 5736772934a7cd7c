"""Inputs, packs and exports at URLs, on servers that the tests start on loopback."""

import http.server
import logging
import os
import sys
import threading
import uuid
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import s3fs
from conftest import (
    contents,
    files_in,
    photo,
    picture_bytes,
    pictures_at,
    samples_of,
    tar_bytes,
    tiny_recipe,
    write_files,
    zip_bytes,
)
from moto.server import ThreadedMotoServer
from torch.utils.data import DataLoader

import vqtok
from vqtok.storage import locations, remote


@pytest.fixture(scope="module")
def s3():
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    settings = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.get_host_and_port()[1]}",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "NO_PROXY": "127.0.0.1",
    }
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        for name, value in settings.items():
            patch.setenv(name, value)
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        yield s3fs.S3FileSystem(use_listings_cache=False)
    server.stop()


@pytest.fixture
def bucket(s3):
    s3.mkdir(name := f"b{uuid.uuid4().hex[:8]}")
    return f"s3://{name}"


@pytest.fixture
def site(monkeypatch):
    """Serves this folder, with no ranges. A request needs the signature."""

    class Handler(http.server.SimpleHTTPRequestHandler):
        def send_head(self):
            return super().send_head() if self.path.endswith("?sig=hush") else self.send_error(403)

        def log_message(self, *_):
            pass

    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    server = http.server.ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(Handler, directory=Path.cwd())
    )
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield f"http://127.0.0.1:{server.server_port}"
    server.shutdown()
    server.server_close()


@pytest.fixture
def data():
    """Every kind of input."""
    files = pictures_at("cat/0.png", "dog/1.png") | {"cat/0.txt": "a cat", "notes.md": ""}
    files |= {
        f"{n}.tar": tar_bytes(pictures_at(f"{n}a.png", f"{n}b.png") | {f"{n}a.txt": b"a"})
        for n in range(3)
    }
    files |= {
        "a.tgz": tar_bytes(pictures_at("2.png"), "w:gz"),
        "a.zip": zip_bytes(pictures_at("3.png", "4.png")),
    }
    write_files("d", files | {"metadata.csv": "file_name,text\ndog/1.png,a dog\n"})
    cells = [{"bytes": picture_bytes(n), "path": f"{n}.png"} for n in range(5)]
    pq.write_table(pa.table({"image": cells}), "d/a.parquet", row_group_size=2)
    np.save("d/a.npy", np.stack([photo(16, 16, seed) for seed in range(3)]))


def upload(s3, folder, url):
    s3.pipe({f"{url}/{name}": data for name, data in contents(folder).items()})


@pytest.mark.parametrize("copied", [True, False])
def test_parts_on_s3_give_what_one_job_on_a_disk_gives(s3, bucket, data, pack, monkeypatch, copied):
    if not copied:
        monkeypatch.setattr(remote, "_MOST_COPIED_BYTES", 0)
    upload(s3, "d", f"{bucket}/d")
    on_s3 = partial(pack, f"{bucket}/d", f"{bucket}/k", shard_size=2)
    local = pack(shard_size=2)
    assert sum(on_s3(part=(n, 3)).encoded for n in range(3)) == local.images == 19
    assert not vqtok.info(f"{bucket}/k")["finished"]
    result = on_s3()
    assert (result.encoded, result.failed, result.passed_over) == (0, [], local.passed_over)
    assert samples_of(f"{bucket}/k") == samples_of("k")
    assert sorted(name.rpartition("/")[2] for name in s3.ls(f"{bucket}/k")) == files_in("k")
    assert on_s3(dry_run=True).units_to_read == 0


def test_a_pack_on_s3_goes_through_every_command(s3, bucket, cli, tiny_run):
    write_files("d", {f"{n:02}.tar": tar_bytes(pictures_at(f"{n}.png")) for n in range(8, 12)})
    upload(s3, "d", bucket)
    pack = f"{bucket}/k"
    assert (
        cli.json("encode", f"{bucket}/{{08..10}}.tar", "-o", pack, "--pack", "-m", tiny_run)[
            "encoded"
        ]
        == 3
    )
    assert cli.json("encode", f"{bucket}/*.tar", "-o", pack, "--pack")["encoded"] == 1
    s3.rm(f"{bucket}/08.tar")
    assert cli.json("encode", f"{bucket}/*.tar", "-o", pack, "--pack", "--prune")["dropped"] == 1
    assert (
        cli.json("decode", pack, "-o", "out")["decoded"] == cli.json("stats", pack)["images"] == 3
    )
    assert cli.json("stats", f"{bucket}/09.tar", "-m", pack)["model"] == "tiny"
    cli.ok("export", pack, "-o", f"{bucket}/t.parquet")
    assert pq.read_table(f"{bucket[5:]}/t.parquet", filesystem=s3).num_rows == 3
    assert "--force" in cli.refuses("export", pack, "-o", f"{bucket}/t.parquet")
    cli.ok("export", pack, "-o", f"{bucket}/e/", "--shard-size", 1)
    cli.ok("export", pack, "-o", f"{bucket}/e/", "--force")
    assert cli.json("decode", f"{bucket}/e", "-o", "again")["decoded"] == 3
    assert contents("again") == contents("out") and vqtok.info(f"{bucket}/e")["images"] == 3
    assert cli.json("stats", f"{bucket}/t.parquet", "-m", f"{bucket}/e")["images"] == 3
    loader = DataLoader(vqtok.TokenDataset(pack), num_workers=1, multiprocessing_context="spawn")
    assert len(list(loader)) == 3
    assert vqtok.train(f"{bucket}/*.tar", "run", tiny_recipe(steps=1)).images == 2


def test_a_read_that_fails_is_named_and_picked_up_by_a_rerun(s3, bucket, cli, monkeypatch):
    write_files(
        "d",
        {f"{n}.tar": tar_bytes(pictures_at(f"{n}.png")) for n in range(3)} | pictures_at("a.png"),
    )
    upload(s3, "d", f"{bucket}/d")
    real = s3fs.S3FileSystem._call_s3

    async def flaky(self, method, *arguments, **options):
        if method == "get_object" and options["Key"] in ("d/1.tar", "d/a.png"):
            raise RuntimeError("the connection was reset")
        return await real(self, method, *arguments, **options)

    line = ("encode", f"{bucket}/d", "-o", "k", "--pack")
    with monkeypatch.context() as patch:
        patch.setattr(s3fs.S3FileSystem, "_call_s3", flaky)
        status, _, err = cli(*line, "--max-failures", 9)
        assert status == 1 and f"{bucket}/d/1.tar: cannot be read" in err and "d/a.png" in err
    assert cli.json(*line)["encoded"] == 2
    with monkeypatch.context() as patch:
        patch.setattr(s3fs.S3FileSystem, "_call_s3", flaky)
        assert cli(*line, "--force", "--prune").status == 1
    assert len(samples_of("k")) == 4


def test_s3_itself_refuses_the_second_of_two_commits(s3, bucket, monkeypatch):
    url = locations.located(f"{bucket}/index")
    assert locations.write_if(url, b"first", None)
    before = locations.stat(locations.located(str(url)))
    assert locations.write_if(url, b"second", before)
    # Both have looked before either writes.
    monkeypatch.setattr(locations, "stat", lambda path: before)
    assert not locations.write_if(url, b"third", before)
    monkeypatch.setattr(remote.Url, "exists", lambda self: False)
    assert not locations.write_if(url, b"fourth", None)
    assert s3.cat(str(url)) == b"second"


def test_a_signed_url_is_read_and_never_stored_or_printed(site, data, cli):
    names = ["0.tar", "1.tar", "a.zip", "a.parquet", "a.npy", "cat/0.png"]
    line = ("encode", *(f"{site}/d/{name}?sig=hush" for name in names), "-o", "k", "--pack")
    said = cli.ok(*line, "--json") + cli.ok(*line) + cli.ok("info", "k")
    assert len(samples_of("k")) == 15
    write_files("d", {"1.tar": tar_bytes({"1a.png": picture_bytes(7), "1b.png": b"junk"})})
    status, out, err = cli(*line)
    assert status == 1 and f"{site}/d/1.tar/1b.png" in err, err
    assert "1 replaced" in out
    for url in (
        f"{site}/d/9.tar?sig=hush",
        f"{site}/d/2.tar?sig=hush2",
        site.replace("//", "//me:hush@") + "/d/2.tar",
    ):
        said += cli.refuses("encode", url, "-o", "k2", "--pack")
    assert "403" in said and "hush" not in said + out + err + str(contents("k"))


@pytest.mark.parametrize(
    "line",
    [
        ("encode", "d", "-o"),
        ("encode", "d/a.png", "-o"),
        ("decode", "a.npy", "-o"),
        ("decode", "a.npy", "--sheet", "-o"),
        ("train", "d", "-o"),
        ("stats", "d", "-o"),
        ("stats", "d", "--report"),
        ("stats", "d", "--save"),
    ],
)
def test_other_outputs_refuse_a_url(cli, f8_v1, line):
    write_files("d", pictures_at("a.png"))
    f8_v1.encode(photo()).save("a.npy")
    message = cli.refuses(*line, "s3://bucket/out?key=hush", status=2)
    assert "s3://bucket/out:" in message and "hush" not in message and not Path("s3:").exists()


def test_a_missing_back_end_is_named(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    assert "'gcs' extra" in cli.refuses("encode", "gs://bucket/a.tar", "-o", "k", "--pack")
    assert "nope://a" in cli.refuses("encode", "nope://a", "-o", "k", "--pack", status=2)
