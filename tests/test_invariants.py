"""Whatever the tree and whatever happens to a job, everything adds up and nothing is lost."""

import contextlib
import hashlib
import os
import shutil
import tempfile
from collections import defaultdict
from pathlib import Path
from unittest import mock

import pytest
from conftest import meanings, picture_bytes, tar_bytes, write_files, zip_bytes
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import vqtok
from vqtok.storage.lock import owning
from vqtok.tokens.folder import described_files
from vqtok.tokens.pack import Pack

PICTURES = [picture_bytes(seed, width=8, height=8) for seed in range(6)]
FOLDERS = st.sampled_from(["", "a/", "a/b/", "train/", ".git/"])
STEMS = st.sampled_from(["0", "1", "x y", "é", ".dot", "0.mask"])
KINDS = st.sampled_from([".png", ".png", ".JPG", ".gif", ".txt", ".txt", ".json", ".md", ""])
TREES = st.lists(st.tuples(FOLDERS, STEMS, KINDS), min_size=1, max_size=14, unique=True)


def content_of(folder, stem, kind):
    """A text names its own place. Every .gif is broken."""
    return PICTURES[0] if kind in (".png", ".JPG") else f"{folder}{stem}".encode()


def packed(kind, members):
    if kind == "zip":
        return zip_bytes(members)
    return tar_bytes(
        {n: d.encode() if isinstance(d, str) else d for n, d in members.items()},
        "w:gz" if kind == "tgz" else "w",
    )


@settings(max_examples=120)
@given(loose=TREES, archives=st.dictionaries(st.sampled_from(["tar", "tgz", "zip"]), TREES))
def test_everything_is_accounted_for_and_each_caption_is_its_own_images(tiny, loose, archives):
    def files(tree):
        return {"".join(entry): content_of(*entry) for entry in tree} | {"z.png": PICTURES[1]}

    trees = {"": files(loose)} | {f"s.{kind}/": files(tree) for kind, tree in archives.items()}
    with tempfile.TemporaryDirectory() as root:
        write_files(f"{root}/in", trees[""])
        write_files(f"{root}/in", {f"s.{k}": packed(k, trees[f"s.{k}/"]) for k in archives})
        options = {"model": tiny, "pack": True, "metrics": False, "layout": "none"}
        result = vqtok.encode_files(f"{root}/in", f"{root}/k", **options)
        stored = {sample.name: sample.info.texts for sample in Pack(Path(root, "k"))}
    counted = result.encoded + len(result.failed) + result.field_files
    assert counted + sum(result.passed_over.values()) == sum(map(len, trees.values()))
    assert len(stored) == result.encoded
    for prefix, tree in trees.items():
        for name in tree:
            stem, kind = os.path.splitext(name)
            if kind not in (".png", ".JPG") or "/." in f"/{name}":
                assert prefix + name not in stored
                continue
            owners = [stem, stem.removesuffix(".mask")]  # WebDataset's key ends at the first dot
            caption = next((owner for owner in owners if f"{owner}.txt" in tree), None)
            assert stored[prefix + name].get("txt") == caption
            key = stem.removesuffix(".mask")
            assert set(stored[prefix + name].values()) <= {key, f"{key}.mask"}


PATHS = st.lists(st.sampled_from(["train", "val", "seg_test", "cat", "dog", "x"]), max_size=3)
OPTIONS = [{}, {"layout": ["{label}/**", "**"]}, {"fields": "all", "store_json": True}]


@settings(max_examples=100)
@given(
    tree=st.lists(st.tuples(PATHS, STEMS, KINDS | st.just(".cls")), min_size=1, max_size=12),
    table=st.sampled_from([None, "", "train/"]),
    options=st.sampled_from(OPTIONS),
)
def test_a_tree_means_the_same_as_a_folder_a_tar_and_a_zip(tiny, tree, table, options):
    files = {
        "/".join([*path, stem + kind]): content_of(path, stem, kind) for path, stem, kind in tree
    }
    if table is not None:
        files[f"{table}metadata.csv"] = b"file_name,text,split\ncat/0.png,a cat,val\n1.png,one,\n"

    def meaning(source):
        try:
            result = vqtok.encode_files(
                source, f"{source}.k", model=tiny, pack=True, metrics=False, **options
            )
        except vqtok.UsageError as error:
            return str(error).rpartition(". ")[2]
        except vqtok.VqtokError:
            return None
        if not result.images:
            return None
        texts = {sample.name: sample.info.texts for sample in Pack(result.output)}
        said = (result.classes, result.layout, result.left_out, result.passed_over)
        return meanings(result.output), texts, said, len(result.failed)

    with tempfile.TemporaryDirectory() as root:
        expected = meaning(write_files(f"{root}/tree", files))
        for kind in ("tar", "tgz", "zip"):
            write_files(root, {f"tree.{kind}": packed(kind, files)})
            assert meaning(f"{root}/tree.{kind}") == expected, kind


class Killed(BaseException):
    pass


@contextlib.contextmanager
def killed_after(changes):
    """From its `changes`-th rename or removal on, a job changes nothing more, cleanup included."""
    left = changes

    def dying(real):
        def call(*arguments, **options):
            nonlocal left
            left -= 1
            if left < 0:
                raise Killed
            return real(*arguments, **options)

        return call

    calls = {name: dying(getattr(os, name)) for name in ("replace", "link", "unlink", "rmdir")}
    real_unlink = os.unlink
    # The system releases a killed job's lock, which here is left to the job itself.
    calls["unlink"] = lambda path, unlink=calls["unlink"]: (
        real_unlink if str(path).endswith(".lock") else unlink
    )(path)
    with mock.patch.multiple(os, **calls), contextlib.suppress(Killed):
        yield


FILES = st.sampled_from(["0.png", "1.png", "2.png", "a/0.png", "a/3.png", "b/0.png", "b/4.png"])
NUMBERS = st.integers(0, len(PICTURES) - 1)
DIGESTS = {hashlib.sha256(data).hexdigest(): data for data in PICTURES}


class Jobs(RuleBasedStateMachine):
    """A stored sample stays until it is pruned or its picture moves, and keeps its meaning."""

    def __init__(self, tokenizer, options):
        super().__init__()
        self.tokenizer, self.options, self.is_pack = tokenizer, options, "pack" in options
        self.root = Path(tempfile.mkdtemp())
        self.source, self.output = self.root / "source", self.root / "output"
        self.versions, self.stored, self.months = defaultdict(set), {}, 0
        for number, name in enumerate(["0.png", "1.png", "a/3.png", "b/4.png"]):
            self.put_picture(name, number)
        write_files(self.root / "other", {f"{n}.png": picture_bytes(50 + n) for n in range(2)})
        self.rerun(2)

    def teardown(self):
        shutil.rmtree(self.root)

    def encode(self, source, shard_size=2, **options):
        options |= {"shard_size": shard_size} if self.is_pack else {}
        options |= {"model": self.tokenizer, "metrics": False, **self.options}
        return vqtok.encode_files(source, self.output, **options)

    def samples(self):
        """Each one's record, grid and meaning."""
        if not self.is_pack:
            found = described_files(self.output)
            return [(i, vqtok.load_tokens(self.output / file).grid, i.label) for file, i in found]
        packs = [Pack(self.output, split) for split in ("train", "validation", "test")]
        assert sum(map(len, packs)) == len(Pack(self.output))
        return [(s.info, s.grids[0], (p.split, p.label_of(s.info))) for p in packs for s in p]

    def pictures(self):
        """The digest of each sound picture in the source, by name."""
        found = {
            p.relative_to(self.source).as_posix(): p.read_bytes()
            for p in self.source.rglob("*.png")
        }
        found |= {f"s.tar/{n}.png": PICTURES[number] for n, number in enumerate(self.members)}
        return {
            name: hashlib.sha256(data).hexdigest()
            for name, data in found.items()
            if data != b"junk"
        }

    def note_versions(self):
        for name, digest in self.pictures().items():
            self.versions[name].add(digest)

    members = ()

    @rule(name=FILES, number=NUMBERS)
    def put_picture(self, name, number):
        write_files(self.source, {name: PICTURES[number]})
        self.note_versions()

    @rule(numbers=st.lists(NUMBERS, min_size=1, max_size=5))
    def put_tar(self, numbers):
        self.members = numbers
        write_files(
            self.source,
            {"s.tar": tar_bytes({f"{n}.png": PICTURES[k] for n, k in enumerate(numbers)})},
        )
        self.note_versions()

    @rule(name=FILES, text=st.sampled_from(["a", "b"]))
    def put_caption(self, name, text):
        write_files(self.source, {name.replace(".png", ".txt"): text})

    @rule(old=FILES, new=FILES)
    def move(self, old, new):
        with contextlib.suppress(FileNotFoundError):
            (self.source / old).rename(self.source / new)
        self.note_versions()

    @rule(name=FILES, keep_junk=st.booleans())
    def damage(self, name, keep_junk):
        write_files(self.source, {name: b"junk"})
        if not keep_junk:
            (self.source / name).unlink()

    @rule(shard_size=st.integers(1, 3), option=st.sampled_from([None, "append", "prune"]))
    def rerun(self, shard_size, option=None):
        try:
            result = self.encode(self.source, shard_size, **{option: True} if option else {})
        except vqtok.VqtokError as error:
            assert ("would lose" in str(error) and not option) or "no images" in str(error)
            return
        assert all("not an image" in problem for problem in result.failed)
        digests = {info.source.name: info.source.sha256 for info, _, _ in self.samples()}
        assert self.pictures().items() <= digests.items()
        if option == "prune" and result.images:
            assert all((self.source / name).exists() or name in self.pictures() for name in digests)
            self.stored = {
                name: kept for name, kept in self.stored.items() if (self.source / name).exists()
            }

    @rule(changes=st.integers(0, 8), shard_size=st.integers(1, 3))
    def killed_rerun(self, changes, shard_size):
        with contextlib.suppress(vqtok.VqtokError), killed_after(changes):
            self.encode(self.source, shard_size)

    @precondition(lambda self: self.is_pack)
    @rule(part=st.sampled_from([(0, 2), (1, 2), (0, 3), (1, 3)]), changes=st.integers(0, 12))
    def part_that_may_die(self, part, changes):
        with contextlib.suppress(vqtok.VqtokError), killed_after(changes):
            self.encode(self.source, part=part, append=True)

    @rule(numbers=st.lists(NUMBERS, min_size=2, max_size=2))
    def append_another_month(self, numbers):
        self.months += 1
        files = {f"{c}/{self.months}0.png": PICTURES[n] for c, n in zip("ac", numbers, strict=True)}
        folder = write_files(self.root / f"month{self.months}", files)
        for name, data in files.items():
            self.versions[f"{folder.name}/{name}"].add(hashlib.sha256(data).hexdigest())
        assert self.encode(folder, append=True).labelled == 2
        shutil.rmtree(folder)

    @rule()
    def job_from_another_source(self):
        with contextlib.suppress(vqtok.VqtokError):
            if {"0.png", "1.png"} <= self.stored.keys():
                assert len(self.encode(self.root / "other").failed) == 2

    @rule()
    def job_while_another_runs(self):
        with owning(self.output), pytest.raises(vqtok.VqtokError, match="in use"):
            self.encode(self.source)

    @invariant()
    def nothing_is_lost_doubled_or_changed_in_meaning(self):
        samples = self.samples()
        now = {info.source.name: (info.source.sha256, meaning) for info, _, meaning in samples}
        assert len(now) == len(samples)
        moved = {digest for name, (digest, _) in now.items() if name not in self.stored}
        for name, (digest, meaning) in self.stored.items():
            assert name in now or (self.is_pack and digest in moved)
            assert now.get(name, ("", None))[0] != digest or now[name][1] == meaning
        self.stored = now
        for info, grid, _ in samples:
            if digest := info.source.sha256:  # or it is marked as being replaced
                assert digest in self.versions[info.source.name]
                assert (grid == self.tokenizer.encode(DIGESTS[digest]).grid).all()


@pytest.mark.parametrize(
    ("options", "examples"), [({}, 15), ({"bare": True}, 15), ({"pack": True}, 40)], ids=str
)
def test_no_stored_sample_is_ever_lost(tiny, options, examples):
    # Shrinking a failure would take minutes.
    limits = settings(max_examples=examples, stateful_step_count=20, phases=[Phase.generate])
    run_state_machine_as_test(lambda: Jobs(tiny, options), settings=limits)
