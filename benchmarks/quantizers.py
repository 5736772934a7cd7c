"""Train the quantizer variants for equal steps, and write docs/quantizers.md's table and plots.

python benchmarks/quantizers.py TRAIN.npy TEST.npy [--runs runs] [--jobs 2]

Finished runs in --runs are reused, so the command can be stopped and repeated.
"""

import argparse
import multiprocessing
from pathlib import Path

import numpy as np
import torch
from common import ROOT, table
from matplotlib.figure import Figure

import vqtok
from vqtok.stats import quality
from vqtok.stats.usage import CodebookUsage

SEEDS = (0, 1, 2)
SHARED = {"steps": 700, "stride": 4, "codebook_size": 512, "batch_size": 16}
CLASSIC = vqtok.Recipe.read(ROOT / "examples" / "classic.toml").given()
ROTATION, UNSCALED = {"gradient": "rotation"}, {"gradient": "unscaled-rotation"}
GROUPS = {
    "Classic, uniform start": {
        "straight-through": CLASSIC,
        "rotation": CLASSIC | ROTATION,
        "unscaled rotation": CLASSIC | UNSCALED,
        "straight-through, γ = 0.025": CLASSIC | {"gamma": 0.025},
        "rotation, γ = 0.025": CLASSIC | ROTATION | {"gamma": 0.025},
    },
    "Classic, k-means start": {
        "straight-through": CLASSIC | {"start": "kmeans"},
        "rotation": CLASSIC | ROTATION | {"start": "kmeans"},
    },
    "Default recipe": {
        "straight-through": {},
        "rotation": ROTATION,
        "cosine, straight-through": {"lookup": "cosine"},
        "cosine, rotation": ROTATION | {"lookup": "cosine"},
        "FSQ 8,8,8": {"levels": (8, 8, 8)},
        "LFQ, 9 bits": {"quantizer": "lfq"},
        "SimVQ": {"quantizer": "simvq"},
    },
}
CURVES = {
    "reconstruction_loss": "Reconstruction loss",
    "quantization_error": "‖q − z‖²",
    "norm_ratio": "‖q‖/‖z‖",
}


def train_and_measure(job):
    arguments, group, variant, seed = job
    torch.set_num_threads(1)
    run = arguments.runs / "".join(filter(str.isalnum, f"{group}{variant}{seed}"))
    if not (run / "model.safetensors").exists():
        recipe = vqtok.Recipe(**GROUPS[group][variant] | SHARED, seed=seed)
        vqtok.train(arguments.train, run, recipe, force=True, device="cpu")
    tokenizer, images = vqtok.load(run, "cpu"), np.load(arguments.test)
    grids = tokenizer.encode_pixels(images)
    decoded = tokenizer.decode_grids(grids, images.shape[2], images.shape[1])
    usage = CodebookUsage(tokenizer.codebook_size)
    usage.add(grids)
    psnr = np.mean([quality.psnr(quality.mse(*pair)) for pair in zip(images, decoded, strict=True)])
    return usage.figures() | {"psnr": psnr}, vqtok.measure(run).log


def spread(values, digits):
    return f"{np.mean(values):.{digits}f} ± {np.std(values, ddof=1):.{digits}f}"


def summary(results):
    rows = []
    for (group, variant), runs in results.items():
        figures = [
            spread([run[0][key] for run in runs], digits)
            for key, digits in (("psnr", 2), ("codes_used", 0), ("perplexity", 0))
        ]
        rows.append([group, variant, *figures])
    return table(["Recipe", "Variant", "PSNR (dB)", "Codes used", "Perplexity"], rows)


def plot(results, path):
    figure = Figure((12, 9), dpi=90, layout="constrained")
    for (group, variants), row in zip(GROUPS.items(), figure.subplots(3, 3), strict=True):
        for (key, label), axes in zip(CURVES.items(), row, strict=True):
            for variant in variants:
                logs = [log for _, log in results[group, variant]]
                steps = [entry["step"] for entry in logs[0]]
                values = np.array([[entry[key] for entry in log] for log in logs])
                axes.plot(steps, values.mean(0), label=variant)
                axes.fill_between(steps, values.min(0), values.max(0), alpha=0.2)
            axes.set(title=f"{group}: {label}", xlabel="Step")
            axes.set_yscale("linear" if key == "norm_ratio" else "log")
            axes.title.set_fontsize(10)
        row[0].legend(fontsize=8)
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train")
    parser.add_argument("test")
    parser.add_argument("--runs", type=Path, default=Path("runs"))
    parser.add_argument("--jobs", type=int, default=2)
    arguments = parser.parse_args()
    keys = [(group, variant) for group, variants in GROUPS.items() for variant in variants]
    jobs = [(arguments, *key, seed) for key in keys for seed in SEEDS]
    with multiprocessing.get_context("spawn").Pool(arguments.jobs) as pool:
        runs = pool.imap(train_and_measure, jobs)
        results = {key: [next(runs) for _ in SEEDS] for key in keys}
    plot(results, ROOT / "docs" / "quantizers.png")
    page, marker = ROOT / "docs" / "quantizers.md", "<!-- results -->\n"
    before, _, after = page.read_text("utf-8").split(marker)
    page.write_text(marker.join([before, f"\n{summary(results)}\n", after]), "utf-8")
    print(summary(results))


if __name__ == "__main__":
    main()
