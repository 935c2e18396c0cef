"""Winograd's transforms, applied to every tile of a feature map in one pass.

A transform is a sparse product with the rows of a (pixels, channels) table, which is what
`embedding_bag` computes. Its indices also do the tiling and the padding.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Size, Tensor
from torch.nn import functional

# Interpolation points for each tile size. With these every coefficient is exact even in bf16, and
# their rounding error is lower than that of the standard points 1 and 2.
_POINTS = {2: (0.0, 1.0, -1.0), 3: (0.0, 1.0, -1.0, 0.5), 4: (0.0, 1.0, -1.0, 2.0, -0.5)}
# The weight transform is multiplied by this to clear the denominators 3 and 5.
WEIGHT_SCALE = {2: 1, 3: 9, 4: 225}
TILES_PER_CHUNK = 512

LinearMap = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Transform:
    """A constant matrix that maps a tile's pixels to its spectrum in the Winograd domain."""

    tile_size: int
    operand: str  # "filters", "inputs" (a tile with its halo) or "outputs"
    mirrored: bool = False

    def build_matrix(self) -> Tensor:
        points = torch.tensor(_POINTS[self.tile_size], dtype=torch.float64)

        def build_vandermonde(n: int) -> Tensor:
            return torch.cat([torch.vander(points, n, increasing=True), torch.eye(n)[-1:]])

        # The Lagrange denominators move from the input transform to the weight transform.
        differences = (points[:, None] - points).fill_diagonal_(1)
        denominators = functional.pad(differences.prod(1), (0, 1), value=1)[:, None]
        matrix_1d = {
            "filters": build_vandermonde(3) / denominators * WEIGHT_SCALE[self.tile_size] ** 0.5,
            "inputs": build_vandermonde(self.tile_size + 2).inverse().T * denominators,
            "outputs": build_vandermonde(self.tile_size),
        }[self.operand].round(decimals=12)
        matrix_2d = torch.kron(matrix_1d.contiguous(), matrix_1d.contiguous()).float()
        return matrix_2d.flip(1) if self.mirrored else matrix_2d


@dataclass(frozen=True)
class Chunk:
    """Several small images, or a strip of a large one: sized to fit in the CPU cache."""

    images: slice
    top: int
    bottom: int

    def read(self, pixels: Tensor, transform: Transform) -> Tensor:
        """Transform this chunk of contiguous (N, H, W, C) `pixels` to (points, tiles, C)."""
        halo = int(transform.operand == "inputs")
        start = max(self.top - halo, 0)
        region = pixels[self.images, start : self.bottom + halo]
        tops = range(self.top - halo - start, self.bottom - halo - start, transform.tile_size)
        apply = _build_forward_transform(transform, region.shape[:3], tops, halo, pixels.dtype)
        return apply(region)

    def write(
        self, spectra: Tensor, transform: Transform, pixels: Tensor, bias: Tensor | None = None
    ) -> None:
        """Transform (points, tiles, C) back, into this chunk of (N, H, W, C) `pixels`."""
        target = pixels[self.images, self.top : self.bottom]
        apply = _build_inverse_transform(transform, target.shape[:3], pixels.dtype)
        values = apply(spectra).view(target.shape)
        if bias is None:
            target.copy_(values)
        else:
            torch.add(values, bias, out=target)


def count_multiplications(height: int, width: int, tile_size: int) -> int:
    """Count the multiplications for one feature map and one 3x3 kernel."""
    return -(-height // tile_size) * -(-width // tile_size) * (tile_size + 2) ** 2


def choose_tile_size(height: int, width: int) -> int:
    return min(_POINTS, key=lambda tile_size: count_multiplications(height, width, tile_size))


def iterate_chunks(pixels: Tensor, tile_size: int) -> Iterator[Chunk]:
    count, height, width, _ = pixels.shape
    tile_rows, tile_columns = -(-height // tile_size), -(-width // tile_size)
    images = -(-count // max(1, min(count, count * tile_rows * tile_columns // TILES_PER_CHUNK)))
    rows = tile_size * -(-tile_rows // max(1, tile_rows * tile_columns // TILES_PER_CHUNK))
    for start in range(0, count, images):
        for top in range(0, height, rows):
            yield Chunk(slice(start, start + images), top, min(top + rows, height))


@functools.lru_cache(64)
def build_weight_transform(tile_size: int, count: int, dtype: torch.dtype) -> LinearMap:
    """Build the map from (count, 3, 3, C) weights to (points, count, C) spectra."""
    sources = torch.arange(count * 9).view(count, 9)
    return _build_spectral_product(Transform(tile_size, "filters").build_matrix(), sources, dtype)


@functools.lru_cache(64)
def build_weight_gradient_transform(tile_size: int, count: int, dtype: torch.dtype) -> LinearMap:
    """Build the transpose of the map from `build_weight_transform`."""
    matrix = Transform(tile_size, "filters").build_matrix().T
    sources = torch.arange(matrix.shape[1] * count).view(-1, count).T
    return _build_sparse_product(matrix, sources[:, None], dtype)


@functools.lru_cache(64)
def _build_forward_transform(
    transform: Transform, shape: Size, tops: range, halo: int, dtype: torch.dtype
) -> LinearMap:
    (count, height, width), offsets = shape, torch.arange(transform.tile_size + 2 * halo)
    lefts = range(-halo, width - halo, transform.tile_size)
    rows = (torch.tensor(tops)[:, None] + offsets)[:, None, :, None]
    columns = (torch.tensor(lefts)[:, None] + offsets)[None, :, None, :]
    in_bounds = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
    pixels = (torch.arange(count).view(-1, 1, 1, 1, 1) * height + rows) * width + columns
    sources = pixels.where(in_bounds, -1).flatten(3).flatten(0, 2)
    # One tile of padding avoids a power-of-two stride between points, which causes cache misses.
    sources = functional.pad(sources, (0, 0, 0, 1), value=-1)
    return _build_spectral_product(transform.build_matrix(), sources, dtype)


@functools.lru_cache(32)
def _build_inverse_transform(transform: Transform, shape: Size, dtype: torch.dtype) -> LinearMap:
    (count, height, width), size, matrix = shape, transform.tile_size, transform.build_matrix().T
    tile_rows, tile_columns = -(-height // size), -(-width // size)
    y, x = torch.arange(height)[:, None], torch.arange(width)
    tiles = (torch.arange(count).view(-1, 1, 1) * tile_rows + y // size) * tile_columns + x // size
    stride = count * tile_rows * tile_columns + 1
    sources = tiles[..., None] + torch.arange(matrix.shape[1]) * stride
    return _build_sparse_product(matrix[y % size * size + x % size], sources, dtype)


def _build_spectral_product(matrix: Tensor, sources: Tensor, dtype: torch.dtype) -> LinearMap:
    """Build a map to (points, tiles, C). Tile-major storage is faster, but bf16 `bmm` copies it."""
    if dtype == torch.bfloat16:
        return _build_sparse_product(matrix[:, None], sources, dtype)
    tile_major_product = _build_sparse_product(matrix, sources[:, None], dtype)
    return lambda values: tile_major_product(values).transpose(0, 1)


def _build_sparse_product(weights: Tensor, sources: Tensor, dtype: torch.dtype) -> LinearMap:
    """Build `(weights * values[sources]).sum(-1)` over rows of `values`. Index -1 is padding."""
    weights, sources = torch.broadcast_tensors(weights.to(dtype), sources.int())
    mask = (weights != 0) & (sources >= 0)
    shape, lengths = mask.shape[:-1], mask.sum(-1).flatten()
    indices, weights, offsets = sources[mask], weights[mask], (lengths.cumsum(0) - lengths).int()

    def apply_product(values: Tensor) -> Tensor:
        rows = values.view(-1, values.shape[-1])
        sums = functional.embedding_bag(
            indices, rows, offsets, mode="sum", per_sample_weights=weights
        )
        return sums.view(*shape, -1)

    return apply_product
