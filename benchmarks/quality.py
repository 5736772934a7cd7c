"""The bundled models beside JPEG, WebP and AVIF at the same bits per pixel.

python benchmarks/quality.py FOLDER      the model card's table
python benchmarks/quality.py --figure    the README's picture

Each codec is searched, image by image, for the two quality settings around the model's rate, and
its scores are interpolated between them in log rate.
"""

import io
import sys
from functools import cache

import numpy as np
import torch
from common import ROOT, photos, table
from PIL import Image, ImageDraw

import vqtok
from vqtok.stats.quality import compare as errors_of

MODELS = ("f4", "f8", "f16")
CODECS = {"JPEG": {"optimize": True}, "WEBP": {"method": 6}, "AVIF": {}}


def codec_scores(pixels, codec, rate):
    """PSNR and MS-SSIM at `rate`, or None if even the lowest quality spends more bits."""

    @cache
    def compressed(quality):
        file = io.BytesIO()
        Image.fromarray(pixels).save(file, codec, quality=quality, **CODECS[codec])
        return file.tell() * 8 / pixels[..., 0].size, file

    def scores(quality):
        decoded = np.asarray(Image.open(compressed(quality)[1]).convert("RGB"))
        (errors,) = errors_of(pixels[None], decoded[None].copy(), torch.device("cpu"))
        return np.array([errors.psnr, errors.ms_ssim])

    low, high = 0, 100
    if compressed(low)[0] > rate:
        return None
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if compressed(middle)[0] <= rate else (low, middle)
    share = np.interp(np.log(rate), np.log([compressed(low)[0], compressed(high)[0]]), [0, 1])
    return scores(low) * (1 - share) + scores(high) * share


def compare(folder):
    images, rows = photos(folder), []
    for model in MODELS:
        measured = vqtok.measure(folder, models=model, realism=0, precision="fp32")
        rate = measured.figures()["bits_per_pixel"]
        ours = np.array([(row.psnr, row.ms_ssim) for row in measured.measured[0].rows])
        rows.append([f"{rate:.3f}", f"**{model}**", len(images), cell(ours), ""])
        for codec in CODECS:
            scores = [codec_scores(pixels, codec, rate) for pixels in images]
            reached = [score is not None for score in scores]
            theirs = np.array([score for score in scores if score is not None])
            same = "" if all(reached) else cell(ours[reached])
            rows.append(["", codec.replace("WEBP", "WebP"), sum(reached), cell(theirs), same])
    return table(["Bits/pixel", "Method", "Images", "PSNR, MS-SSIM", "vqtok on those images"], rows)


def cell(scores):
    return "{:.2f} dB, {:.4f}".format(*scores.mean(0)) if len(scores) else "-"


def figure():
    """Crops at twice their size, since the differences are a pixel or two wide."""
    from skimage import data

    side, zoom, gap = 128, 2, 4
    crops = [(data.chelsea(), 112, 72), (data.astronaut(), 160, 64)]
    versions = {"Original": None, "f8-v1": ("f8-v1", 0)}
    versions |= {f"f8-v2, realism {realism}": ("f8-v2", realism) for realism in (0, 1)}
    step = side * zoom + gap
    sheet = Image.new("RGB", (len(versions) * step - gap, len(crops) * step + 22), "white")
    for column, (label, version) in enumerate(versions.items()):
        for row, (pixels, left, top) in enumerate(crops):
            picture = Image.fromarray(pixels)
            if version:
                tokenizer = vqtok.load(version[0], precision="fp32")
                picture = tokenizer.decode(tokenizer.encode(pixels), realism=version[1])
            crop = picture.crop((left, top, left + side, top + side))
            enlarged = crop.resize((side * zoom,) * 2, Image.Resampling.NEAREST)
            sheet.paste(enlarged, (column * step, row * step))
        ImageDraw.Draw(sheet).text(
            (column * step + 2, len(crops) * step), label, "black", font_size=16
        )
    sheet.save(ROOT / "docs" / "models.png", optimize=True)


if __name__ == "__main__":
    figure() if sys.argv[1] == "--figure" else print(compare(sys.argv[1]))
