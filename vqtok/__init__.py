"""Turn images into grids of integer tokens, and back.

Names are imported on first use, so that the command line starts without torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vqtok.errors import UsageError as UsageError
    from vqtok.errors import VqtokError as VqtokError
    from vqtok.images.read import read_image as read_image
    from vqtok.images.sheet import contact_sheet as contact_sheet
    from vqtok.jobs.decode import decode_files as decode_files
    from vqtok.jobs.encode.job import encode_files as encode_files
    from vqtok.jobs.export import export as export
    from vqtok.jobs.importing import import_model as import_model
    from vqtok.jobs.info import info as info
    from vqtok.jobs.stats import measure as measure
    from vqtok.models.catalog import bundled_models as bundled_models
    from vqtok.sampler import BucketSampler as BucketSampler
    from vqtok.stats.report import write_report as write_report
    from vqtok.stats.table import write_csv as write_csv
    from vqtok.tokenizer import Tokenizer as Tokenizer
    from vqtok.tokenizer import load as load
    from vqtok.tokenizer import wrap as wrap
    from vqtok.tokens.dataset import TokenDataset as TokenDataset
    from vqtok.tokens.file import Tokens as Tokens
    from vqtok.tokens.file import load_tokens as load_tokens
    from vqtok.training.job import train as train
    from vqtok.training.recipe import Recipe as Recipe

__version__ = "0.3.0"

_MODULES = {
    "BucketSampler": "sampler",
    "Recipe": "training.recipe",
    "TokenDataset": "tokens.dataset",
    "Tokenizer": "tokenizer",
    "Tokens": "tokens.file",
    "UsageError": "errors",
    "VqtokError": "errors",
    "bundled_models": "models.catalog",
    "contact_sheet": "images.sheet",
    "decode_files": "jobs.decode",
    "encode_files": "jobs.encode.job",
    "export": "jobs.export",
    "import_model": "jobs.importing",
    "info": "jobs.info",
    "load": "tokenizer",
    "load_tokens": "tokens.file",
    "measure": "jobs.stats",
    "read_image": "images.read",
    "train": "training.job",
    "wrap": "tokenizer",
    "write_csv": "stats.table",
    "write_report": "stats.report",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'vqtok' has no attribute {name!r}")
    return getattr(import_module(f"vqtok.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
