"""A picture whose pixels are all there is read, whatever is wrong around them."""

import io
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from conftest import photo, picture_bytes
from PIL import Image, ImageCms, ImageFile, PngImagePlugin
from test_images import ADOBE_COLORANTS, icc_profile

import vqtok

SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
P3, PQ = bytes((12, 13, 0, 1)), bytes((9, 16, 0, 1))
STALE_XMP = b'<x:xmpmeta><rdf:Description tiff:Orientation="6"/></x:xmpmeta>'


def saved(kind, **options):
    return picture_bytes(0, kind, 48, 32, **options)


def read(source, **options):
    return np.asarray(vqtok.read_image(source, **options))


def png_with(*chunks, checksum=None):
    """(kind, body) chunks, after the header."""
    extra = b"".join(
        struct.pack(">I4s", len(body), kind)
        + body
        + struct.pack(">I", checksum or zlib.crc32(kind + body))
        for kind, body in chunks
    )
    return saved("PNG")[:33] + extra + saved("PNG")[33:]


def jpeg_with(marker, body):
    return b"\xff\xd8" + struct.pack(">BBH", 0xFF, marker, len(body) + 2) + body + saved("JPEG")[2:]


@pytest.mark.parametrize("kind", ["AVIF", "JPEG", "WEBP", "PNG", "TIFF"])
def test_a_stale_xmp_orientation_turns_nothing(kind):
    text = PngImagePlugin.PngInfo()
    text.add_itxt("XML:com.adobe.xmp", STALE_XMP.decode())
    data = saved(kind, xmp=STALE_XMP, pnginfo=text, tiffinfo={700: STALE_XMP})
    assert np.array_equal(read(data), read(saved(kind)))
    assert kind == "TIFF" or read(Image.open(io.BytesIO(data))).shape == (32, 48, 3)


def test_an_avifs_own_rotation_is_applied():
    exif = Image.Exif()
    exif[0x0112] = 6
    assert read(saved("AVIF", exif=exif)).shape == (48, 32, 3)


@pytest.mark.parametrize(
    "data",
    [
        saved("PNG", icc_profile=(struct.pack(">I", 1_500_000) + SRGB[4:]).ljust(1_500_000, b"\0")),
        png_with((b"iTXt", b"Comment\0\0\0\0\0hello"), checksum=1),
        png_with((b"iCCP", b"sRGB\0\0" + zlib.compress(SRGB)), checksum=1),
        png_with((b"zTXt", b"workflow\0\0" + zlib.compress(bytes(80 << 20), 1))),
        png_with((b"eXIf", b"nonsense"), (b"pHYs", b""), (b"sRGB", b""), (b"gAMA", b"\0")),
        saved("PNG")[:-12],
        saved("PNG") + b"trailing bytes",
    ],
    ids=range(7),
)
def test_a_png_with_bad_or_huge_metadata(data):
    assert np.array_equal(read(data), photo(48, 32))


@pytest.mark.parametrize(
    "data",
    [
        saved("JPEG", dpi=(72, 72), exif=b"Exif\0\0http://ns.adobe.com/xap/1.0/\0<x/>"),
        jpeg_with(0xE1, b"Exif\0\0II*\0\xff\xff\xff\x7f"),
        jpeg_with(0xE0, b"JFIF\0"),
        jpeg_with(0xE2, b"MPF\0broken"),
        jpeg_with(0xED, b"Photoshop 3.0\08BIM\x03\xed"),
        jpeg_with(0xEE, b"Adobe"),
        saved("JPEG")[:-2],
        saved("JPEG")[:-1],
        saved("JPEG", progressive=True)[:-2],
        saved("JPEG", restart_marker_blocks=1)[:-2],
    ],
    ids=range(10),
)
@pytest.mark.filterwarnings("ignore")
def test_a_jpeg_with_bad_metadata_or_no_end_marker(data):
    assert np.array_equal(read(data), read(saved("JPEG")))


def test_other_formats_with_a_cut_end_or_bad_exif():
    assert np.array_equal(read(saved("WEBP", xmp=STALE_XMP)[:-9]), read(saved("WEBP")))
    assert np.array_equal(read(saved("GIF")[:-1]), read(saved("GIF")))
    assert np.array_equal(read(saved("WEBP", exif=b"nonsense")), read(saved("WEBP")))
    exif = Image.Exif()
    exif[0x0131] = "camera"
    broken = saved("AVIF", exif=exif).replace(b"MM\0*", b"????")
    assert np.array_equal(read(broken), read(saved("AVIF")))


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_blocks": 1}])
@pytest.mark.parametrize("host_allows", [False, True])
def test_a_jpeg_cut_anywhere_is_refused_or_whole(monkeypatch, options, host_allows):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", host_allows)
    data = saved("JPEG", **options)
    whole, accepted = read(data), 0
    for length in range(300, len(data)):
        try:
            assert np.array_equal(read(data[:length]), whole), length
            accepted += 1
        except vqtok.VqtokError as error:
            assert "truncated" in str(error)
    assert 2 <= accepted < 6 and ImageFile.LOAD_TRUNCATED_IMAGES is host_allows


def test_a_profile_is_needed_so_its_faults_are_named():
    with pytest.raises(vqtok.VqtokError, match="ICC colour profile is damaged"):
        read(png_with((b"iCCP", b"x\0\0not deflate")))
    with pytest.raises(vqtok.VqtokError, match="limit of 64 MiB"):
        read(png_with((b"iCCP", b"x\0\0" + zlib.compress(bytes(65 << 20), 1))))


def test_cicp_is_found_anywhere_and_outranks_a_profile():
    comment = (b"tEXt", b"Comment\0" + b"x" * 5000)
    profile = (b"iCCP", b"x\0\0" + zlib.compress(icc_profile(2.2, ADOBE_COLORANTS)))
    expected = read(png_with((b"cICP", P3)))
    assert not np.array_equal(expected, photo(48, 32))
    Path("a.png").write_bytes(data := png_with(comment, profile, (b"cICP", P3)))
    for source in (data, Image.open("a.png"), Image.open(io.BytesIO(data))):
        assert np.array_equal(read(source), expected) and np.array_equal(read(source), expected)
    with pytest.raises(vqtok.VqtokError, match="HDR"):
        read(png_with(comment, profile, (b"cICP", PQ)))
    assert np.array_equal(read(png_with((b"tEXt", b"a\0\0\0\0\x04cICP" + PQ))), photo(48, 32))


def test_bytes_and_files_are_read_as_their_path_is(f8):
    Path("a.jpg").write_bytes(data := saved("JPEG"))
    expected = f8.encode("a.jpg")
    with open("a.jpg", "rb") as file:
        for tokens in (f8.encode(data), f8.encode(io.BytesIO(data)), f8.encode(file)):
            assert np.array_equal(tokens.grid, expected.grid)
            assert tokens.info.source.sha256 == expected.info.source.sha256
    with open("a.jpg") as text, pytest.raises(vqtok.VqtokError, match="'rb'"):
        f8.encode(text)
