"""Damaged pictures and tars, against the parsers that we wrote: read whole, or refused in a line.

For a longer run: FUZZ_CASES=20000 pytest tests/test_fuzz_containers.py
"""

import gzip
import io
import os
import random
import tarfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from conftest import assert_one_line, photo, picture_bytes
from PIL import Image, ImageCms

import vqtok
from vqtok.cli.output import plain
from vqtok.images import containers
from vqtok.images.colour import UndefinedColour
from vqtok.sources.annotation import annotate
from vqtok.sources.reader import Visit
from vqtok.sources.sample import Account, load
from vqtok.sources.scan import Scan
from vqtok.sources.selection import Selection

CASES = int(os.environ.get("FUZZ_CASES", 300))
pytestmark = pytest.mark.filterwarnings("ignore")
PICTURES = {
    "png": {"format": "PNG"},
    "apng": {"format": "PNG", "save_all": True, "append_images": [Image.new("RGB", (24, 16))]},
    "jpeg": {"format": "JPEG", "restart_marker_blocks": 1},
    "progressive": {"format": "JPEG", "progressive": True},
    "webp": {"format": "WEBP", "xmp": b"<x>" * 20},
    "avif": {"format": "AVIF"},
}
TARS = {"gnu": tarfile.GNU_FORMAT, "pax": tarfile.PAX_FORMAT, "gz": tarfile.PAX_FORMAT}
NUMBERS = [b"\0\0\0\0", b"\xff\xff\xff\xff", b"\x7f\xff\xff\xff", b"\x80\0\0\0", b"7777", b"-001"]


def damaged(data, rng):
    """Bytes are changed, added, dropped or repeated, and a field may get an extreme value."""
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        at, other = rng.randrange(len(data)), rng.randrange(len(data))
        piece = rng.choice([rng.randbytes(1), rng.choice(NUMBERS), data[other : other + 12]])
        data[at : at + rng.choice([len(piece), len(piece), 0, 9])] = piece
    return bytes(data[: rng.choice([len(data), len(data), rng.randrange(len(data))])])


def tagged_picture(kind):
    """It is turned by its EXIF tag, so losing that shows."""
    file, exif = io.BytesIO(), Image.Exif()
    exif[0x0112] = 6
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    profile = profile[:24] + bytes(12) + profile[36:]  # without its date, so that runs repeat
    Image.fromarray(photo(24, 16)).save(file, exif=exif, icc_profile=profile, **PICTURES[kind])
    return file.getvalue()


def pixels_or_none(data):
    try:
        return np.array(vqtok.read_image(data, max_pixels=100_000))
    except vqtok.VqtokError as error:
        assert_one_line(error)
        return None


@pytest.mark.parametrize("kind", PICTURES)
def test_a_damaged_picture_raises_nothing_but_our_errors(kind):
    rng, whole = random.Random(0), tagged_picture(kind)
    cases = [damaged(whole, rng) for _ in range(CASES)]
    for data in cases:
        pixels_or_none(data)
    # Directly too, since the reader would report a slip of ours as the file's damage. That is
    # quick enough to give every length field a zero as well.
    for data in cases + [whole[:at] + bytes(2) + whole[at + 2 :] for at in range(len(whole))]:
        with suppress(UndefinedColour):
            containers.unwrap_png(data)
        containers.without_metadata(data)
        containers.jpeg_endings(data)
        containers.avif_code_points(data)


@pytest.mark.parametrize("kind", PICTURES)
def test_a_cut_picture_is_refused_or_has_every_pixel(kind):
    whole = tagged_picture(kind)
    expected, stride = pixels_or_none(whole), -(-len(whole) // CASES)
    assert expected.shape == (24, 16, 3)
    for size in {*range(0, len(whole), stride), *range(len(whole) - 80, len(whole))}:
        found = pixels_or_none(whole[:size])
        assert found is None or np.array_equal(found, expected), size


@pytest.mark.parametrize("progressive", [False, True])
def test_a_jpeg_that_lacks_only_its_last_blocks_bytes_is_not_guessed_at(progressive):
    for seed in range(CASES // 10):
        whole = picture_bytes(seed, "JPEG", 64, 48, progressive=progressive)
        expected = pixels_or_none(whole)
        assert np.array_equal(pixels_or_none(whole[:-2]), expected)
        for missing in range(3, 10):
            found = pixels_or_none(whole[:-missing])
            assert found is None or np.array_equal(found, expected), (seed, missing)


def sample_tar(kind):
    file = io.BytesIO()
    members = {"0.png": picture_bytes(0), "0.txt": b"a cup", f"{'é' * 60}/1.png": picture_bytes(1)}
    with tarfile.open(fileobj=file, mode="w", format=TARS[kind]) as tar:
        for name, data in members.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(data)
            tar.addfile(entry, io.BytesIO(data))
        for name, link in (("2.png", tarfile.SYMTYPE), ("3.png", tarfile.LNKTYPE)):
            entry = tarfile.TarInfo(name)
            entry.type, entry.linkname = link, "0.png"
            tar.addfile(entry)
    used = -(-len(file.getvalue().rstrip(b"\0")) // 512) * 512
    return file.getvalue()[: used + 1024]


def read_tar(name, data):
    """Each picture's bytes and caption, and whether anything failed or was passed over."""
    Path(name).write_bytes(data)
    found, problems, visit = [], [], Visit(Account(), reads_pictures=True)
    try:
        for sample in (scan := Scan([Path(name)], Selection())).samples(visit):
            if sample.problem:
                problems.append(sample.problem)
            else:
                found.append((load(sample.content, name), annotate(sample, scan.selection).texts))
    except vqtok.VqtokError as error:
        problems.append(error)
    for problem in problems:
        assert_one_line(plain(problem))  # a name may hold a line break, which is printed escaped
    return found, bool(problems or +visit.account.passed_over)


@pytest.mark.parametrize("kind", TARS)
def test_a_damaged_tar_loses_no_picture_in_silence(kind):
    rng, name, whole = random.Random(0), "a.tar.gz" if kind == "gz" else "a.tar", sample_tar(kind)
    whole = gzip.compress(whole, mtime=0) if kind == "gz" else whole
    expected, is_reported = read_tar(name, whole)
    assert len(expected) == 4 and not is_reported
    for case in range(CASES):
        is_cut = case % 4 == 0
        data = whole[: rng.randrange(len(whole))] if is_cut else damaged(whole, rng)
        found, is_reported = read_tar(name, data)
        # A plain tar has checksums for its headers alone.
        assert is_reported or (found == expected if is_cut or kind == "gz" else len(found) == 4), (
            case
        )


@pytest.mark.parametrize("kind", TARS)
def test_senseless_headers_with_right_checksums_raise_nothing_but_our_errors(kind):
    rng, whole = random.Random(0), sample_tar(kind)
    headers = [at for at in range(0, len(whole), 512) if whole[at + 257 : at + 262] == b"ustar"]
    sizes = [b"\xff" * 12, b"\xff" * 10 + b"\xfc\0", b"\x80" + b"\x7f" * 11, b"7" * 11, b"-1", b"0"]
    for _ in range(CASES):
        data, at = bytearray(whole), rng.choice(headers)
        fields = [
            (124, rng.choice(sizes).ljust(12, b"\0")),
            (156, bytes([rng.choice(b"01234567LKSxgX\0")])),
            (
                rng.choice([0, 157, 345]),
                rng.choice([b"../a.png", b"/a.png", b"2.png\0", b"\0", b"\xff"]),
            ),
            (rng.randrange(500), rng.choice(NUMBERS)),
        ]
        for start, value in rng.sample(fields, rng.randint(1, 3)):
            data[at + start : at + start + len(value)] = value
        data[at + 148 : at + 156] = b" " * 8
        data[at + 148 : at + 155] = b"%06o\0" % sum(data[at : at + 512])
        found, is_reported = read_tar("a.tgz", gzip.compress(data) if kind == "gz" else data)
        assert found or is_reported
