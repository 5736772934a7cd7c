"""Anyone's own tokenizer as a backend."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from vqtok.errors import UsageError, VqtokError, cause_of
from vqtok.images.options import Filter
from vqtok.models.autoencoder import to_levels
from vqtok.models.backend import whole_input
from vqtok.models.config import WrappedConfig
from vqtok.models.file import ModelInfo, Precision
from vqtok.runtime.batching import BatchLimits
from vqtok.runtime.precision import full_precision

_CPU_BATCH_PIXELS, _GPU_BATCH_PIXELS = 1 << 18, 1 << 20


class Wrapped:
    """The module stays its owner's: it is not copied, frozen or left in another mode."""

    halo: int | None = None

    def __init__(self, module: nn.Module, name: str, config: WrappedConfig) -> None:
        has_methods = all(
            callable(getattr(module, method, None)) for method in ("encode", "decode")
        )
        if not (isinstance(module, nn.Module) and has_methods):
            raise UsageError(
                f"{name}: wrap takes a torch.nn.Module with encode and decode methods."
            )
        self.network, self._name, self._config = module, name, config

    def encode(self, pixels: Tensor, limits: BatchLimits, precision: Precision) -> Tensor:
        stride, size, grids = self._config.stride, self._config.codebook_size, []
        floats = (t.dtype for t in self.network.parameters() if t.is_floating_point())
        dtype = next(floats, torch.float32)
        for batch in limits.batches(len(pixels), pixels[0].numel() // 3):
            padded = whole_input(pixels[batch].to(limits.device), stride)
            count, _, height, width = padded.shape
            given = padded.to(dtype).contiguous()
            indices = self._call(
                "encode", given, (count, height // stride, width // stride), precision
            )
            if (
                indices.is_floating_point()
                or not 0 <= indices.long().min() <= indices.long().max() < size
            ):
                raise VqtokError(
                    f"{self._name}: its encode gave {indices.dtype} values that are not indices "
                    f"from 0 to {size - 1:,}. Return the tokens, or correct codebook_size."
                )
            grids.append(indices.long())
        return torch.cat(grids).to(pixels.device)

    def decode(
        self,
        grids: Tensor,
        size: tuple[int, int],
        realism: float,
        limits: BatchLimits,
        precision: Precision,
    ) -> Tensor:
        (width, height), stride, pictures = size, self._config.stride, []
        for batch in limits.batches(len(grids), width * height):
            count, rows, columns = (given := grids[batch].to(limits.device)).shape
            pixels = self._call(
                "decode", given, (count, 3, rows * stride, columns * stride), precision
            )
            if not (pixels.is_floating_point() and pixels.isfinite().all()):
                raise VqtokError(
                    f"{self._name}: its decode must give finite floats in −1..1. Correct it."
                )
            pictures.append(to_levels(pixels[:, :, :height, :width]))
        return torch.cat(pictures).contiguous().to(grids.device)

    def decoding_precision(self, realism: float, precision: Precision) -> str:
        return "bf16" if precision == "bf16" else "fp32"

    def limits(self, usual: BatchLimits) -> BatchLimits:
        """One thread calls it, since nothing says that several may."""
        pixels = _CPU_BATCH_PIXELS if usual.device.type == "cpu" else _GPU_BATCH_PIXELS
        return usual._replace(pixels=pixels, threads=1)

    def codebook(self) -> Tensor:
        raise UsageError(
            f"{self._name}: is wrapped, so vqtok does not know its codebook. Ask the module."
        )

    def tensors(self) -> dict[str, Tensor]:
        """All of them count for its tokens, since nothing says which are only the decoder's."""
        state = self.network.state_dict()
        return {
            f"module.{name}": values for name, values in state.items() if isinstance(values, Tensor)
        }

    def describe(self, earlier: ModelInfo) -> ModelInfo:
        return self.info(earlier.filter)

    def info(self, filter: Filter | None) -> ModelInfo:
        tensors, config = self.tensors(), self._config
        # A module without weights has only its name to be told by.
        digest = hashlib.sha256(
            repr((config.stride, config.codebook_size, "" if tensors else self._name)).encode()
        )
        for name, values in sorted(tensors.items()):
            digest.update(f"{name} {values.dtype} {tuple(values.shape)}".encode())
            digest.update(
                values.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().data
            )
        found = digest.hexdigest()
        return ModelInfo(
            name=self._name, config=config, fingerprint=found, weights_sha256=found, filter=filter
        )

    def _call(
        self, method: str, given: Tensor, shape: tuple[int, ...], precision: Precision
    ) -> Tensor:
        try:
            with self._running(given.device, precision):
                result = getattr(self.network, method)(given)
        except (VqtokError, MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # it is anyone's code
            raise VqtokError(
                f"{self._name}: its {method} failed on shape {tuple(given.shape)} "
                f"({type(error).__name__}: {cause_of(error)}). Correct it, or pass the `size` "
                "that it needs."
            ) from error
        if not isinstance(result, Tensor) or result.shape != shape:
            found = (
                f"shape {tuple(result.shape)}"
                if isinstance(result, Tensor)
                else f"a {type(result).__name__}"
            )
            raise VqtokError(
                f"{self._name}: its {method} gave {found}, and not a tensor of shape {shape}. "
                "Correct it, or the stride."
            )
        return result

    @contextmanager
    def _running(self, device: torch.device, precision: Precision) -> Iterator[None]:
        training = [module for module in self.network.modules() if module.training]
        try:
            for module in training:
                module.training = False
            autocast = torch.autocast(device.type, torch.bfloat16, precision == "bf16")
            with torch.no_grad(), full_precision(device), autocast:
                yield
        finally:
            for module in training:
                module.training = True
