import io
import struct
import sys
import zlib
from pathlib import Path

import numpy as np
import pillow_heif
import pytest
import tifffile
from conftest import SHARED, photo, save_photo
from PIL import Image, ImageCms

import vqtok

SRGB_COLORANTS = [(0.4361, 0.2225, 0.0139), (0.3851, 0.7169, 0.0971), (0.1431, 0.0606, 0.7141)]
ADOBE_COLORANTS = [(0.6097, 0.3111, 0.0195), (0.2053, 0.6257, 0.0609), (0.1492, 0.0632, 0.7446)]


def read(source, **options):
    return np.asarray(vqtok.read_image(source, **options)).astype(int)


def icc_profile(gamma, colorants=None):
    """A minimal matrix profile, or a grey one."""

    def xyz(values):
        return b"XYZ \0\0\0\0" + struct.pack(">3i", *(round(v * 65536) for v in values))

    white, curve = (
        xyz((0.9642, 1, 0.8249)),
        b"curv" + struct.pack(">IIHH", 0, 1, round(gamma * 256), 0),
    )
    tags = {b"wtpt": white} if colorants else {b"wtpt": white, b"kTRC": curve}
    for channel, colorant in zip((b"r", b"g", b"b"), colorants or (), strict=False):
        tags |= {channel + b"XYZ": xyz(colorant), channel + b"TRC": curve}
    table, body, start = b"", b"", 132 + 12 * len(tags)
    for name, data in tags.items():
        table += name + struct.pack(">II", start + len(body), len(data))
        body += data
    space = b"RGB " if colorants else b"GRAY"
    header = struct.pack(
        ">III4s4s4s12x4s", start + len(body), 0, 0x02100000, b"mntr", space, b"XYZ ", b"acsp"
    )
    return (
        (header.ljust(68, b"\0") + white[8:]).ljust(128, b"\0")
        + struct.pack(">I", len(tags))
        + table
        + body
    )


def write_png(width, depth, colour_type, row, **chunks):
    """One row, in layouts that Pillow cannot write."""
    header = struct.pack(">IIBBBBB", width, 1, depth, colour_type, 0, 0, 0)
    parts = {"IHDR": header, **chunks, "IDAT": zlib.compress(b"\0" + row), "IEND": b""}
    data = b"\x89PNG\r\n\x1a\n"
    for name, body in parts.items():
        chunk = name.encode() + body
        data += struct.pack(">I", len(body)) + chunk + struct.pack(">I", zlib.crc32(chunk))
    Path("raw.png").write_bytes(data)
    return "raw.png"


@pytest.mark.parametrize("suffix", [".png", ".tiff", ".webp"])
def test_eight_exif_orientations_give_identical_tokens(f8, suffix):
    upright = photo(40, 24)
    turned = upright.transpose(1, 0, 2)
    stored = [upright, upright[:, ::-1], upright[::-1, ::-1], upright[::-1]]
    stored += [turned, turned[::-1], turned[::-1, ::-1], turned[:, ::-1]]
    for orientation, pixels in enumerate(stored, 1):
        exif = Image.Exif()
        exif[0x0112] = orientation
        path = f"{orientation}{suffix}"
        Image.fromarray(pixels).save(path, exif=exif, lossless=True)
        assert np.array_equal(read(path), upright)
        assert np.array_equal(read(vqtok.read_image(Image.open(path))), upright)
        assert np.array_equal(f8.encode(path).grid, f8.encode(upright).grid)


def test_icc_profiles_are_converted_to_srgb():
    Image.new("RGB", (2, 2), (144, 255, 60)).save(
        "a.png", icc_profile=icc_profile(2.2, ADOBE_COLORANTS)
    )
    assert np.abs(read("a.png")[0, 0] - (0, 255, 0)).max() <= 6  # sRGB green, in Adobe RGB
    Image.fromarray(np.array([[3, 128]], np.uint8)).save("g.png", icc_profile=icc_profile(1.0))
    assert np.abs(read("g.png")[0, :, 0] - (28, 188)).max() <= 1


def test_an_srgb_tag_changes_nothing_and_a_damaged_one_is_refused():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    Image.fromarray(photo()).save("a.png", icc_profile=srgb)
    assert np.array_equal(read("a.png"), photo())
    Image.fromarray(photo()).save("b.png", icc_profile=srgb[:90])
    with pytest.raises(vqtok.VqtokError, match=r"b\.png: its ICC"):
        read("b.png")


def test_linear_16_bit_keeps_its_shadows():
    profile = b"icc\0\0" + zlib.compress(icc_profile(1.0, SRGB_COLORANTS))
    path = write_png(1, 16, 2, struct.pack(">3H", 120, 120, 120), iCCP=profile)
    assert read(path).tolist() == [[[6, 6, 6]]]


def test_code_point_tags():
    p3_red = bytes((234, 51, 35))  # sRGB red, in Display P3
    assert (
        np.abs(read(write_png(1, 8, 2, p3_red, cICP=bytes((12, 13, 0, 1)))) - (255, 0, 0)).max()
        <= 3
    )
    with pytest.raises(vqtok.VqtokError, match="HDR"):
        read(write_png(1, 8, 2, p3_red, cICP=bytes((9, 16, 0, 1))))


@pytest.mark.parametrize("order", "<>")
def test_16_bits_are_scaled_in_either_byte_order(order):
    values = np.array([[0, 257 * 100, 65535]], np.uint16)
    tifffile.imwrite("grey.tif", values, byteorder=order)
    tifffile.imwrite("rgb.tif", values[..., None].repeat(3, 2), byteorder=order, photometric="rgb")
    tifffile.imwrite("inverse.tif", 65535 - values, photometric="miniswhite")
    Image.fromarray(values).save("grey.png")
    Path("grey.pgm").write_bytes(b"P5 3 1 65535\n" + values.astype(">u2").tobytes())
    for path in ("grey.tif", "rgb.tif", "inverse.tif", "grey.png", "grey.pgm"):
        assert read(path)[0, :, 1].tolist() == [0, 100, 255], path


@pytest.mark.parametrize(
    ("mode", "value", "expected"),
    [
        ("1", 1, [255] * 3),
        ("L", 9, [9] * 3),
        ("P", (1, 2, 3), [1, 2, 3]),
        ("F", 0.2, [51] * 3),
        ("CMYK", (255, 0, 0, 0), [0, 255, 255]),
    ],
)
def test_other_modes(mode, value, expected):
    Image.new(mode, (1, 1), value).save("a.tif")
    assert read("a.tif")[0, 0].tolist() == expected


def test_transparency_goes_on_the_background():
    Image.new("RGBA", (1, 1), (0, 0, 0, 128)).save("a.png")
    assert read("a.png").tolist() == [[[127] * 3]]
    assert read("a.png", background="red").tolist() == [[[127, 0, 0]]]


@pytest.mark.parametrize(
    ("depth", "colour_type", "row", "chunks", "opaque"),
    [
        (8, 3, b"\0\1", {"PLTE": b"\1\1\1\2\2\2", "tRNS": b"\0"}, 2),
        (4, 0, b"\x31", {"tRNS": b"\0\3"}, 17),
        (16, 0, b"UUUV", {"tRNS": b"UU"}, 85),
        (8, 2, b"\1\1\1\2\2\2", {"tRNS": b"\0\1" * 3}, 2),
        (16, 2, b"\5\5" * 3 + b"\5\6" * 3, {"tRNS": b"\5\5" * 3}, 5),
    ],
)
def test_trns_hides_exactly_its_colour(depth, colour_type, row, chunks, opaque):
    assert read(write_png(2, depth, colour_type, row, **chunks))[0, :, 0].tolist() == [255, opaque]


@pytest.mark.parametrize("highest", [1023, 4095])
def test_ten_or_twelve_bits_in_sixteen_are_refused(highest):
    Image.fromarray(np.linspace(0, highest, 64).reshape(8, 8).astype(np.uint16)).save("scan.tif")
    with pytest.raises(vqtok.VqtokError, match=f"end at {highest:,}"):
        read("scan.tif")


@pytest.mark.parametrize("suffix", [".gif", ".png", ".tiff", ".webp"])
def test_frames(cli, suffix):
    frames = [Image.new("RGB", (8, 8), (level,) * 3) for level in (10, 20, 30)]
    frames[0].save(f"a{suffix}", save_all=True, append_images=frames[1:], lossless=True)
    assert [read(f"a{suffix}", frame=n)[0, 0, 0] for n in (1, 2, 3)] == [10, 20, 30]
    assert "frame 1 of 3" in cli.ok("encode", f"a{suffix}")
    assert "only 3" in cli.refuses("encode", f"a{suffix}", "--frame", 4, "-o", "b.npy")


def test_avif_and_heic(monkeypatch):
    Image.fromarray(photo()).save("a.avif", quality=95)
    pillow_heif.from_pillow(Image.fromarray(photo())).save("a.heic", quality=95)
    for path in ("a.avif", "a.heic"):
        assert np.abs(read(path) - photo()).mean() < 3
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(vqtok.VqtokError, match="'heic' extra"):
        read("a.heic")


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        (np.array([[0, 1.5]], np.float32), "0 to 1.5"),
        (np.array([[np.nan]], np.float32), "floating-point"),
        (np.array([[1, 2]], np.int32), "no defined range"),
        (np.zeros((5, 5, 3), np.float32), "32-bit floating-point"),
    ],
)
def test_values_without_a_range_are_refused(values, cause):
    tifffile.imwrite("a.tif", values, photometric="rgb" if values.ndim == 3 else None)
    with pytest.raises(vqtok.VqtokError, match=cause):
        read("a.tif")


def test_arrays():
    grey = photo()[..., 0]
    assert np.array_equal(read(grey), read(grey[..., None]))
    assert np.array_equal(read(grey)[..., 2], grey)
    assert (read(np.zeros((2, 2, 4), np.uint8)) == 255).all()
    for array in (photo() / 255, photo().transpose(2, 0, 1), photo()[None], photo()[:0]):
        with pytest.raises(vqtok.VqtokError):
            read(array)


def test_size_resizes_the_short_side_and_crops_the_centre():
    pixels = np.zeros((40, 120, 3), np.uint8)
    pixels[:, 30:90] = 200
    assert np.array_equal(read(pixels, size=16), np.full((16, 16, 3), 200))


def test_reading_leaves_pillows_guard_and_the_callers_image_alone():
    guard, image = Image.MAX_IMAGE_PIXELS, Image.open(save_photo("a.png"))
    vqtok.read_image(image, size=8)
    assert (guard, (64, 48)) == (Image.MAX_IMAGE_PIXELS, image.size)


@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP", "AVIF", "TIFF", "GIF", "BMP"])
def test_truncated_files_are_refused(cli, format):
    file = io.BytesIO()
    Image.fromarray(photo(200, 200)).save(file, format)
    Path("cut.png").write_bytes(file.getvalue()[: file.tell() // 2])
    assert "truncated" in cli.refuses("encode", "cut.png")


@pytest.mark.skipif(not SHARED.exists(), reason="needs the public sample files")
def test_public_samples_are_read_except_tiffs_of_no_clear_range():
    paths = sorted((SHARED / "formats").glob("*/*"))
    refusals = {}
    for path in paths:
        try:
            vqtok.read_image(path)
        except vqtok.VqtokError as error:
            refusals[path] = str(error)
    assert len(paths) > 200
    assert "nearly black" in refusals.pop(SHARED / "formats/tiff/16bit.cropped.tif")
    assert len(refusals) <= 5
    assert all(p.parent.name == "tiff" and "floating-point" in m for p, m in refusals.items())
