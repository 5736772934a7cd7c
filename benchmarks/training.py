"""What training achieves, and how fast.

python benchmarks/training.py blocks TRAIN TEST    gated against plain, at equal minutes on a core
python benchmarks/training.py tuning TRAIN TEST    four minutes of default fine-tuning of f8-v2
python benchmarks/training.py realism TRAIN TEST   a short realism stage on a small model
python benchmarks/training.py rate [TRAIN]         megapixels a second of f8-v2's two stages
"""

import argparse
import multiprocessing
import tempfile
from pathlib import Path

import numpy as np
import torch
from common import ROOT, machine, mosaic, photos, random_crops, table

import vqtok


def figures(test, model, **options):
    return vqtok.measure(test, models=model, **options).figures()


def train_on_one_core(job):
    train, test, run, settings = job
    torch.set_num_threads(1)
    steps = vqtok.train(train, run, vqtok.Recipe(**settings), device="cpu", force=True).steps
    found = figures(test, run, device="cpu")
    return f"{steps:,}", f"{found['psnr']:.2f}", f"{found['ms_ssim']:.4f}"


def blocks(train, test, runs):
    jobs = {}
    for stride in (8, 16):
        default = vqtok.Recipe(stride=stride).resolved().given()
        shape = {key: default[key] for key in default if key.endswith(("_widths", "_blocks"))}
        for kind, settings in (("plain", shape), ("gated", {})):
            settings = settings | {"stride": stride, "minutes": 3}
            jobs[stride, kind] = train, test, runs / f"{kind}{stride}", settings
    with multiprocessing.get_context("spawn").Pool(2) as pool:
        results = pool.map(train_on_one_core, jobs.values(), 1)
    rows = [[*key, *result] for key, result in zip(jobs, results, strict=True)]
    return table(["Stride", "Blocks", "Steps", "PSNR (dB)", "MS-SSIM"], rows)


def by_realism(test, models):
    rows = []
    for label, model, realisms in models:
        for realism in realisms:
            found = figures(test, model, realism=realism, lpips=True)
            rows.append([label, realism, f"{found['psnr']:.2f}", f"{found['lpips']:.4f}"])
    return table(["Model", "Realism", "PSNR (dB)", "LPIPS"], rows)


def tuning(train, test, runs):
    result = vqtok.train(
        train, runs / "tuned", vqtok.Recipe(minutes=4), start_from="f8-v2", force=True
    )
    models = [("f8-v2", "f8-v2", (0, 1)), (f"after {result.steps} steps", runs / "tuned", (0, 1))]
    return by_realism(test, models)


def realism(train, test, runs):
    if not (runs / "soft" / "model.safetensors").exists():
        vqtok.train(train, runs / "soft", vqtok.Recipe(stride=16, steps=2300), force=True)
    recipe = vqtok.Recipe(steps=6000, objective="realism", decoder_only=True)
    result = vqtok.train(train, runs / "sharp", recipe, start_from=runs / "soft", force=True)
    label = f"after {result.steps} steps in {result.seconds / 60:.0f} min"
    return by_realism(test, [(label, runs / "sharp", (0, 0.5, 1))])


def rate(train, test, runs):
    """From the log, between steps 250 and 1,450, so new bases and log entries are included."""
    if train is None:
        np.save(
            train := runs / "crops.npy",
            list(random_crops([mosaic(photos(), 2000, 2000)], 200, 400, 400)),
        )
    rows, base = [], None
    for stage in (1, 2):
        recipe = vqtok.Recipe.read(ROOT / "models" / f"f8-v2-stage{stage}.toml")
        recipe, run = (
            recipe.override(steps=1450, compile=True, validation_images=4),
            runs / f"stage{stage}",
        )
        vqtok.train(train, run, recipe, start_from=base, force=True, on_warning=print)
        times = {entry["step"]: entry["seconds"] for entry in vqtok.measure(run).log}
        step = (times[1450] - times[250]) / 1200
        megapixels = recipe.batch_size * recipe.crop_size**2 / 1e6
        rows.append(
            [
                stage,
                f"{1000 * step:.1f}",
                f"{megapixels / step:.0f}",
            ]
        )
        base = run
    return table(["Stage", "ms a step", "Megapixels a second"], rows)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (blocks, tuning, realism, rate)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("part", choices=parts)
    parser.add_argument("train", nargs="?")
    parser.add_argument("test", nargs="?")
    parser.add_argument("--runs", type=Path, help="keep the runs in this folder")
    arguments = parser.parse_args()
    print(machine())
    with tempfile.TemporaryDirectory() as scratch:
        print(
            parts[arguments.part](arguments.train, arguments.test, arguments.runs or Path(scratch))
        )
