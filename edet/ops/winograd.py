"""3 × 3 convolution by Winograd's F(4 × 4, 3 × 3) (Lavin and Gray 2016), for float32 on a CPU.

A 4 × 4 tile of outputs is Aᵀ[(G w) ⊙ (Bᵀ x)], which takes 36 multiplications per pair of channels in
place of 144. PyTorch has no such kernel on a CPU. Tensors here are [B, H, W, C]; T counts tiles.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_BAND_VALUES = 2**20  # pixels are processed in bands of about this many values, so that tiles stay in cache
_LEAST_TILES = 384  # in a band, or its products would be too thin to run at full speed

Band = tuple[slice, slice]  # images and rows


def _transforms() -> tuple[Tensor, Tensor, Tensor]:
    """A [36, 16], G [36, 9] and the one-dimensional Bᵀ [6, 6], by Toom–Cook interpolation."""
    points = torch.tensor([0, 0.625, -0.625, 1.5, -1.5], dtype=torch.float64)  # these keep rounding small

    def evaluate(coefficients: int) -> Tensor:
        at_infinity = torch.eye(coefficients, dtype=torch.float64)[-1:]
        return torch.cat([points[:, None] ** torch.arange(coefficients), at_infinity])

    a, g = evaluate(4), evaluate(3)
    return torch.kron(a, a).float(), torch.kron(g, g).float(), evaluate(6).inverse().T.float().contiguous()


_A, _G, _BT = _transforms()


def pays_off(x: Tensor, weight: Tensor, backward_too: bool) -> bool:
    """Whether input [B, C, H, W] has the channels and pixels to repay transforming tiles and weights."""
    exact = x.device.type == "cpu" and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    channels, pixels = min(weight.shape[:2]), x.numel() // x.shape[1]
    least_channels, least_pixels = (32, channels) if backward_too else (128, 1.5 * channels)
    return exact and channels >= least_channels and pixels >= max(400, least_pixels)


def conv3x3(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.conv2d(x, weight, bias, padding=1)` for x [B, C, H, W], returned channels-last."""
    return _Convolution.apply(x, weight, bias)


def _bands(pixels: Tensor) -> Iterator[Band]:
    """Groups of whole images, or where one image is too large, runs of its rows of tiles."""
    images, height, width, channels = pixels.shape
    rows, columns = -(-height // 4), -(-width // 4)
    most_rows = -(-max(_LEAST_TILES, _BAND_VALUES // (16 * channels)) // columns)
    together, run = max(1, round(most_rows / rows)), -(-rows // max(1, round(rows / most_rows)))
    for image in range(0, images, together):
        for row in range(0, rows, run):
            yield slice(image, image + together), slice(4 * row, min(4 * (row + run), height))


def _tiles(pixels: Tensor, band: Band, border: int) -> Tensor:
    """The band's 4 × 4 tiles with `border` pixels around each: [side, side, T × C]."""
    (images, rows), side = band, 4 + 2 * border
    top, bottom = rows.start - border, rows.stop + -rows.stop % 4 + border
    above, below = max(0, -top), max(0, bottom - pixels.shape[1])
    padded = F.pad(pixels[images, top + above : bottom], (0, 0, border, border + -pixels.shape[2] % 4, above, below))
    return padded.unfold(1, side, 4).unfold(2, side, 4).permute(4, 5, 0, 1, 2, 3).reshape(side, side, -1)


def _spectrum(pixels: Tensor, band: Band) -> Tensor:
    """Bᵀ x B of every overlapping tile: [36, T, C]."""
    return (_BT @ (_BT @ _tiles(pixels, band, border=1)).view(6, -1)).view(36, -1, pixels.shape[3])


def _write_tiles(product: Tensor, out: Tensor) -> None:
    """Turns products [36, T, K] back into pixels, in out [B, H, W, K]."""
    images, height, width, channels = out.shape
    rows, columns = -(-height // 4), -(-width // 4)
    tiles = (_A.T @ product.view(36, -1)).view(4, 4, images, rows, columns, channels).permute(2, 3, 0, 4, 1, 5)
    if height % 4 == width % 4 == 0:
        out.view(tiles.shape).copy_(tiles)
    else:
        out.copy_(tiles.reshape(images, rows * 4, columns * 4, channels)[:, :height, :width])


def _filters(weight: Tensor, flipped: bool) -> Tensor:
    """G w Gᵀ of weight [K, C, 3, 3]: [36, K, C]. Reversing G's nine columns flips the kernel."""
    taps = weight.permute(2, 3, 0, 1).reshape(9, -1)
    return ((_G.flip(1) if flipped else _G) @ taps).view(36, *weight.shape[:2])


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        shape = (len(x), len(weight), *x.shape[2:])
        y = torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=torch.channels_last)
        pixels, out, filters = x.permute(0, 2, 3, 1), y.permute(0, 2, 3, 1), _filters(weight, flipped=False)
        for band in _bands(pixels):
            _write_tiles(_spectrum(pixels, band) @ filters.mT, out[band])
            if bias is not None:
                out[band].add_(bias)
        return y

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        # The input's gradient is grad_y convolved with the flipped kernel. That convolution is linear in
        # the kernel too, so one spectrum of grad_y serves both gradients.
        x, weight = ctx.saved_tensors
        pixels, upstream = x.permute(0, 2, 3, 1), grad_y.permute(0, 2, 3, 1)
        filters = _filters(weight, flipped=True)
        grad_x, grad_filters = pixels.new_empty(pixels.shape), torch.zeros_like(filters)
        for band in _bands(upstream):
            spectrum = _spectrum(upstream, band)
            _write_tiles(spectrum @ filters, grad_x[band])
            inputs = (_A @ _tiles(pixels, band, border=0).view(16, -1)).view(36, -1, x.shape[1])
            grad_filters.baddbmm_(spectrum.mT, inputs)
        grad_weight = (_G.flip(1).T @ grad_filters.view(36, -1)).view(3, 3, *weight.shape[:2]).permute(2, 3, 0, 1)
        grad_bias = upstream.sum((0, 1, 2)) if ctx.needs_input_grad[2] else None
        return grad_x.permute(0, 3, 1, 2), torch.empty_like(weight).copy_(grad_weight), grad_bias
