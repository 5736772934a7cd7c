"""`-m package:factory`: the user's own function, which gives a Tokenizer.

Only what the user types gets here. A name in a stored file is never imported.
"""

import os
import pkgutil
import sys
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from vqtok.errors import UsageError, VqtokError, cause_of
from vqtok.models.file import ModelInfo


def names_factory(spec: str) -> bool:
    module, _, function = spec.partition(":")
    return all(name.isidentifier() for name in (*module.split("."), *function.split(".")))


@dataclass(frozen=True)
class Factory:
    spec: str

    @property
    def info(self) -> ModelInfo:
        info: ModelInfo = self.tokenizer.info
        return info

    @cached_property
    def tokenizer(self) -> Any:
        # Last, so that a file here cannot stand in for an installed package.
        if os.getcwd() not in sys.path:
            sys.path.append(os.getcwd())
        try:
            made = pkgutil.resolve_name(self.spec)()
        except VqtokError:
            raise
        except Exception as error:  # it is anyone's code
            raise VqtokError(
                f"{self.spec}: failed ({type(error).__name__}: {cause_of(error)}). It must name a "
                "function without arguments, in a module that is installed or in this folder."
            ) from error
        if not isinstance(getattr(made, "info", None), ModelInfo):
            raise UsageError(
                f"{self.spec}: gave a {type(made).__name__}. Return vqtok.wrap(module, …) from it."
            )
        return made
