"""3×3 convolution by Winograd's F(4×4, 3×3) (arXiv 1509.09308), for training on a CPU in fp32.

It needs a quarter of the multiplications, and all of them are matrix products. It also rounds
about ten times as much as a direct convolution, so tokens are never made with it.
"""

from functools import lru_cache

import torch
from torch import Tensor

_TILE = 4
_PATCH = _TILE + 2
# With fewer channels, the transforms cost more than the products save.
_FEWEST_CHANNELS = 64


def _on_both_axes(*rows: tuple[float, ...]) -> Tensor:
    matrix = torch.tensor(rows, dtype=torch.float32, device="cpu")
    return torch.kron(matrix, matrix)


_PATCH_TRANSFORM = _on_both_axes(
    (4, 0, -5, 0, 1, 0),
    (0, -4, -4, 1, 1, 0),
    (0, 4, -4, -1, 1, 0),
    (0, -2, -1, 2, 1, 0),
    (0, 2, -1, -2, 1, 0),
    (0, 4, 0, -5, 0, 1),
)
_KERNEL_TRANSFORM = _on_both_axes(
    (6, 0, 0), (-4, -4, -4), (-4, 4, -4), (1, 2, 4), (1, -2, 4), (0, 0, 24)
).div(24**2)
_TILE_TRANSFORM = _on_both_axes(
    (1, 1, 1, 1, 1, 0), (0, 1, -1, 2, -2, 0), (0, 1, 1, 4, 4, 0), (0, 1, -1, 8, -8, 1)
)


def winograd_is_faster(features: Tensor) -> bool:
    _, channels, rows, columns = features.shape
    in_fp32 = features.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    whole_tiles = rows % _TILE == columns % _TILE == 2
    return features.is_cpu and in_fp32 and whole_tiles and channels >= _FEWEST_CHANNELS


def winograd_conv(features: Tensor, kernel: Tensor, bias: Tensor) -> Tensor:
    """(N, C, H + 2, W + 2) -> (N, O, H, W). H and W are multiples of 4."""
    count, channels, rows, columns = features.shape
    rows, columns = rows - 2, columns - 2
    outputs, points = len(kernel), _PATCH**2
    positions = features.permute(0, 2, 3, 1).reshape(-1, channels)
    patches = positions.index_select(0, _patch_positions(count, rows, columns)).view(points, -1)
    patches = (_PATCH_TRANSFORM @ patches).view(points, -1, channels)
    kernels = _KERNEL_TRANSFORM @ kernel.permute(2, 3, 1, 0).reshape(9, -1)
    tiles = _TILE_TRANSFORM @ (patches @ kernels.view(points, channels, outputs)).view(points, -1)
    tiles = tiles.view(_TILE, _TILE, count, rows // _TILE, columns // _TILE, outputs)
    result = tiles.permute(2, 3, 0, 4, 1, 5).reshape(count, rows, columns, outputs)
    # The sum comes last, because an in-place ReLU on a view has a slow backward pass.
    return result.permute(0, 3, 1, 2) + bias[:, None, None]


@lru_cache(maxsize=8)
def _patch_positions(count: int, rows: int, columns: int) -> Tensor:
    """Flat indices, ordered (row in patch, column in patch, image, tile row, tile column)."""
    row, column = (
        (torch.arange(_PATCH)[:, None] + torch.arange(0, side, _TILE)) for side in (rows, columns)
    )
    image = torch.arange(count)[:, None, None] * (rows + 2)
    return (
        (image + row[:, None, None, :, None]) * (columns + 2) + column[:, None, None, :]
    ).flatten()
