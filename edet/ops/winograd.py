"""3 × 3 convolution by Winograd's F(4 × 4, 3 × 3) (Lavin and Gray 2016), for float32 on a CPU.

A 4 × 4 tile of outputs is Aᵀ[(G w) ⊙ (Bᵀ x)], which takes 36 multiplications per pair of channels in
place of 144. PyTorch has no such kernel on a CPU. Tensors here are [B, H, W, C]; T counts tiles.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_CHUNK_VALUES = 2**20  # images are processed in groups of about this size, so that tiles stay in cache


def _transforms() -> tuple[Tensor, Tensor, Tensor]:
    """A [36, 16], G [36, 9] and the one-dimensional Bᵀ [6, 6], by Toom–Cook interpolation."""
    points = torch.tensor([0, 0.625, -0.625, 1.5, -1.5], dtype=torch.float64)  # these keep rounding small

    def evaluate(coefficients: int) -> Tensor:
        at_infinity = torch.eye(coefficients, dtype=torch.float64)[-1:]
        return torch.cat([points[:, None] ** torch.arange(coefficients), at_infinity])

    a, g = evaluate(4), evaluate(3)
    return torch.kron(a, a).float(), torch.kron(g, g).float(), evaluate(6).inverse().T.float().contiguous()


_A, _G, _BT = _transforms()


def pays_off(x: Tensor, weight: Tensor) -> bool:
    """Whether input [B, C, H, W] has the channels and pixels to repay transforming tiles and weights."""
    exact = x.device.type == "cpu" and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    channels = min(weight.shape[:2])
    return exact and channels >= 64 and x.numel() // x.shape[1] >= 8 * channels


def conv3x3(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.conv2d(x, weight, bias, padding=1)` for x [B, C, H, W], returned channels-last."""
    return _Convolution.apply(x, weight, bias)


def _chunks(x: Tensor) -> list[slice]:
    images = max(1, _CHUNK_VALUES // x[0].numel())
    return [slice(first, first + images) for first in range(0, len(x), images)]


def _tiles(x: Tensor, border: int) -> Tensor:
    """The 4 × 4 tiles of x with `border` pixels around each: [side, side, T × C]."""
    side = 4 + 2 * border
    padded = F.pad(x, (0, 0, border, border + -x.shape[2] % 4, border, border + -x.shape[1] % 4))
    return padded.unfold(1, side, 4).unfold(2, side, 4).permute(4, 5, 0, 1, 2, 3).reshape(side, side, -1)


def _spectrum(x: Tensor) -> Tensor:
    """Bᵀ x B of every overlapping tile: [36, T, C]."""
    return (_BT @ (_BT @ _tiles(x, border=1)).view(6, -1)).view(36, -1, x.shape[3])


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
        for chunk in _chunks(pixels):
            _write_tiles(_spectrum(pixels[chunk]) @ filters.mT, out[chunk])
            if bias is not None:
                out[chunk] += bias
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
        for chunk in _chunks(upstream):
            spectrum = _spectrum(upstream[chunk])
            _write_tiles(spectrum @ filters, grad_x[chunk])
            inputs = (_A @ _tiles(pixels[chunk], border=0).view(16, -1)).view(36, -1, x.shape[1])
            grad_filters.baddbmm_(spectrum.mT, inputs)
        grad_weight = (_G.flip(1).T @ grad_filters.view(36, -1)).view(3, 3, *weight.shape[:2]).permute(2, 3, 0, 1)
        grad_bias = upstream.sum((0, 1, 2)) if ctx.needs_input_grad[2] else None
        return grad_x.permute(0, 3, 1, 2), torch.empty_like(weight).copy_(grad_weight), grad_bias
