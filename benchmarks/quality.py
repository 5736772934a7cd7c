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
from common import ROOT, photos, table
from PIL import Image, ImageDraw

import vqtok
from vqtok.stats import quality as metrics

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
        return np.array(
            [metrics.psnr(metrics.mse(pixels, decoded)), metrics.ms_ssim(pixels, decoded)]
        )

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
        measured = vqtok.measure(folder, models=model)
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
    from skimage.data import astronaut

    original, box, side = astronaut(), (96, 16, 352, 272), 256
    panels = {"Original": Image.fromarray(original)}
    for model in MODELS:
        tokenizer = vqtok.load(model)
        label = f"{model}: {(side // tokenizer.stride) ** 2:,} tokens"
        panels[label] = tokenizer.decode(tokenizer.encode(original))
    sheet = Image.new("RGB", (4 * (side + 4) - 4, side + 26), "white")
    for index, (label, panel) in enumerate(panels.items()):
        sheet.paste(panel.crop(box), (index * (side + 4), 0))
        ImageDraw.Draw(sheet).text((index * (side + 4) + 2, side + 4), label, "black", font_size=16)
    sheet.save(ROOT / "docs" / "models.png", optimize=True)


if __name__ == "__main__":
    figure() if sys.argv[1] == "--figure" else print(compare(sys.argv[1]))
