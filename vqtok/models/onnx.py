"""A model's encoder and decoder as ONNX graphs, for any batch and size."""

import logging
import warnings

import torch
from torch import Tensor, nn

from vqtok.models.autoencoder import Autoencoder, to_levels, to_unit_range
from vqtok.models.file import ModelInfo
from vqtok.overrides import Change, SettingsOverride

# They report on libraries that vqtok does not use, and on optimisations that were not needed.
_NOISY_LOGGERS = (
    "torch.onnx._internal.exporter._registration",
    "onnxscript.optimizer._constant_folding",
)
override_settings = SettingsOverride()


class _Encoder(nn.Module):
    def __init__(self, network: Autoencoder) -> None:
        super().__init__()
        self.network = network

    def forward(self, pixels: Tensor) -> Tensor:
        """(N, 3, H, W) uint8 -> (N, h, w) int64."""
        stride = self.network.config.stride
        for axis in (2, 3):  # up to whole tokens, by indices, which need no branch on the size
            length = pixels.shape[axis]
            indices = torch.arange((length + stride - 1) // stride * stride).clamp(max=length - 1)
            pixels = pixels.index_select(axis, indices)
        latents = self.network.encoder(to_unit_range(pixels.permute(0, 2, 3, 1)))
        return self.network.quantizer.indices_of(latents)


class _Decoder(nn.Module):
    def __init__(self, network: Autoencoder, realism: float) -> None:
        super().__init__()
        self.decoder, self.quantizer = network.decoder.frozen(realism), network.quantizer

    def forward(self, tokens: Tensor) -> Tensor:
        """(N, h, w) int64 -> (N, 3, H, W) uint8."""
        decoded = self.decoder(self.quantizer.codes_of(tokens))
        return to_levels(decoded).permute(0, 3, 1, 2)


def onnx_files(network: Autoencoder, info: ModelInfo, realism: float) -> tuple[bytes, bytes]:
    """The encoder's and the decoder's. Each names its model in its metadata."""
    stride = info.config.stride
    pixels = torch.zeros(2, 3, 5 * stride + 1, 7 * stride + 3, dtype=torch.uint8)
    tokens = torch.zeros(2, 5, 7, dtype=torch.int64)
    about = {"model": info.name, "fingerprint": info.fingerprint}
    return (
        _export(_Encoder(network), pixels, ("pixels", "tokens"), about),
        _export(
            _Decoder(network, realism),
            tokens,
            ("tokens", "pixels"),
            about | {"realism": str(realism)},
        ),
    )


def _silence(change: Change) -> None:
    for name in _NOISY_LOGGERS:
        change(logging.getLogger(name), "disabled", True)


def _export(
    module: nn.Module, example: Tensor, names: tuple[str, str], about: dict[str, str]
) -> bytes:
    sides = ("height", "width") if names[0] == "pixels" else ("rows", "columns")
    axes = {0: "batch", example.ndim - 2: sides[0], example.ndim - 1: sides[1]}
    with (
        warnings.catch_warnings(action="ignore"),
        override_settings(_silence),
    ):
        program = torch.onnx.export(
            module.eval(),
            (example,),
            input_names=names[:1],
            output_names=names[1:],
            dynamic_shapes=(axes,),
            dynamo=True,
            verbose=False,
        )
    assert program
    for node in program.model.graph:
        node.metadata_props.clear()  # stack traces, with this machine's paths
    program.model.metadata_props.update(about)
    return program.model_proto.SerializeToString()
