"""Another program's checkpoint as a vqtok model file."""

from dataclasses import dataclass
from pathlib import Path
from typing import get_args

from vqtok.errors import UsageError
from vqtok.images.options import Filter
from vqtok.models import probe
from vqtok.models.checkpoints import read_checkpoint
from vqtok.models.conversion import Converted, convert
from vqtok.models.families import FAMILIES, WeightSet
from vqtok.stats.quality import mse, psnr
from vqtok.storage.atomic import check_output, write_bytes
from vqtok.storage.locations import PathLike, on_disk
from vqtok.tokenizer import Tokenizer

# Every public VQGAN reaches about 20 dB or more on ImageNet.
_LEAST_PSNR = 16.0


@dataclass(frozen=True)
class ImportResult:
    output: Path
    model: str
    fingerprint: str
    family: str
    weights: WeightSet | None  # which were taken, if the file has both sets
    stride: int
    codebook_size: int
    parameters: int
    dropped: int  # tensors that are no part of the tokenizer
    filter: Filter | None
    psnr: float  # of one small photo
    warning: str | None
    replaced: bool


def import_model(
    source: PathLike,
    output: PathLike,
    *,
    family: str | None = None,
    weights: WeightSet | None = None,
    name: str | None = None,
    filter: Filter | None = None,
    force: bool = False,
    device: str = "auto",
) -> ImportResult:
    """What `vqtok import` does."""
    path = on_disk(output)
    if path.suffix != ".safetensors":
        raise UsageError(f"{path}: a model file's name ends in .safetensors. Change `output`.")
    for option, value, known in (
        ("family", family, FAMILIES),
        ("weights", weights, get_args(WeightSet)),
        ("filter", filter, get_args(Filter)),
    ):
        if value not in (None, *known):
            raise UsageError(f"`{option}={value!r}`: unknown. Use {', '.join(known)}.")
    replaced = check_output(path, force=force, inputs=[Path(str(source))])
    place, sets, config = read_checkpoint(str(source))
    converted = convert(place, name or path.stem, sets, config, family, weights, filter=filter)
    del sets
    model = converted.model
    data, parameters = model.to_bytes(), sum(values.size for values in model.weights.values())
    photo = probe.photo()
    quality = psnr(mse(photo[0], Tokenizer.of(model, device).round_trip(photo)[1][0]))
    write_bytes(path, data, replace=replaced, durable=True)
    return ImportResult(
        output=path,
        model=model.info.name,
        fingerprint=model.info.fingerprint,
        family=converted.family,
        weights=converted.weights,
        stride=model.info.config.stride,
        codebook_size=model.info.config.codebook_size,
        parameters=parameters,
        dropped=converted.dropped,
        filter=model.info.filter,
        psnr=quality,
        warning=_likely_cause(converted, quality) if quality < _LEAST_PSNR else None,
        replaced=replaced,
    )


def _likely_cause(converted: Converted, quality: float) -> str:
    own = FAMILIES[converted.family]
    causes = []
    for name, other in FAMILIES.items():
        if other.mark == own.mark and other.pixel_range != own.pixel_range:
            causes.append(f"its pixel range is that of `family={name!r}`")
        elif other.mark == own.mark and other.score != own.score:
            causes.append(f"its score is that of `family={name!r}`")
    if converted.weights:
        other_set = "plain" if converted.weights == "ema" else "ema"
        causes.append(f"it needs `weights={other_set!r}`")
    causes.append("it is untrained, or was trained on other than photos")
    likely = ", or ".join(causes)
    return f"{quality:.1f} dB is far too low for a trained tokenizer. Most likely {likely}."
