"""Turn images into grids of integer tokens, and back.

Names are imported on first use, so that the command line starts without torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vqtok.catalog import bundled_models as bundled_models
    from vqtok.dataset import TokenDataset as TokenDataset
    from vqtok.errors import UsageError as UsageError
    from vqtok.errors import VqtokError as VqtokError
    from vqtok.evaluation.measure import measure as measure
    from vqtok.evaluation.report import write_report as write_report
    from vqtok.evaluation.table import write_csv as write_csv
    from vqtok.formats.images import read_image as read_image
    from vqtok.formats.tokens import Tokens as Tokens
    from vqtok.formats.tokens import load_tokens as load_tokens
    from vqtok.jobs.decode import decode_files as decode_files
    from vqtok.jobs.encode import encode_files as encode_files
    from vqtok.tokenizer import Tokenizer as Tokenizer
    from vqtok.tokenizer import load as load
    from vqtok.training.loop import train as train
    from vqtok.training.recipe import Recipe as Recipe

__version__ = "0.1.0"

_MODULES = {
    "Recipe": "training.recipe",
    "TokenDataset": "dataset",
    "Tokenizer": "tokenizer",
    "Tokens": "formats.tokens",
    "UsageError": "errors",
    "VqtokError": "errors",
    "bundled_models": "catalog",
    "decode_files": "jobs.decode",
    "encode_files": "jobs.encode",
    "load": "tokenizer",
    "load_tokens": "formats.tokens",
    "measure": "evaluation.measure",
    "read_image": "formats.images",
    "train": "training.loop",
    "write_csv": "evaluation.table",
    "write_report": "evaluation.report",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'vqtok' has no attribute {name!r}")
    return getattr(import_module(f"vqtok.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
