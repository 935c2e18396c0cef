"""Winograd's minimal filtering for 3x3 convolutions on the CPU (Lavin and Gray, 2015).

F(4x4, 3x3) needs a quarter of the multiplications: tiles and weights are transformed, multiplied
pointwise, and transformed back.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.grad import conv2d_input, conv2d_weight

from vgg_lab.backends.cpu import winograd_tiles as tiles
from vgg_lab.backends.cuda_graph import is_capturing
from vgg_lab.utils.hardware import get_memory_format, has_cpu_instructions

_CHANNELS_LAST_PACKAGES = ("torch", "torchvision", "timm", "vgg_lab")  # accept channels-last inputs


class WinogradConv2d(nn.Conv2d):
    """A convolution that uses Winograd's method where that is faster, and torch's elsewhere."""

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # TorchScript skips the branch only for this exact test.
            if _is_supported(self) and _should_use_winograd(input, self.weight, self.training):
                cast_input = input.bfloat16() if torch.is_autocast_enabled("cpu") else input
                output = winograd_conv2d(cast_input, self.weight, self.bias)
                is_nchw = input.is_contiguous() and self.weight.is_contiguous()
                return output.contiguous() if is_nchw else output  # matches nn.Conv2d
            if max(self.stride) > 1 and _needs_full_precision(input, self.stride):
                with torch.autocast("cpu", enabled=False):
                    return self._conv_forward(input.float(), self.weight, self.bias)
        return self._conv_forward(input, self.weight, self.bias)


def optimize_convolutions(model: nn.Module) -> None:
    """Switch `model` to the fastest memory format and convolution algorithm, in place.

    Its parameters, their names and the function that it computes do not change. User-defined
    modules keep the contiguous format, because `x.view(len(x), -1)` fails on any other.
    """
    user_modules: set[nn.Module] = set()
    for module in model.modules():
        if type(module).__module__.partition(".")[0] not in _CHANNELS_LAST_PACKAGES:
            user_modules.update(module.modules())
            if _make_inputs_contiguous not in module._forward_pre_hooks.values():
                module.register_forward_pre_hook(_make_inputs_contiguous)
    for module in model.modules():
        if isinstance(module, nn.Conv2d) and module not in user_modules:
            module.to(memory_format=get_memory_format())  # type: ignore[call-overload]
        if type(module) is nn.Conv2d and (_is_supported(module) or max(module.stride) > 1):
            module.__class__ = WinogradConv2d


def _make_inputs_contiguous(module: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(value.contiguous() if isinstance(value, Tensor) else value for value in inputs)


def is_eager(*tensors: Tensor) -> bool:
    """Return whether no tracer, `torch.func` transform or forward-mode AD tracks `tensors`.

    None of those supports a custom backward pass.
    """
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or is_capturing():
        return False
    transformed = torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0
    return not transformed and all(
        type(tensor) in (Tensor, nn.Parameter)
        and not torch._C._functorch.is_legacy_batchedtensor(tensor)
        for tensor in tensors
    )


def _is_supported(layer: nn.Conv2d) -> bool:
    """Check the geometry. This runs at each call, because users modify `stride` and `dilation`."""
    geometry = layer.kernel_size, layer.stride, layer.dilation, layer.groups, layer.padding_mode
    return geometry == ((3, 3), (1, 1), (1, 1), 1, "zeros") and layer.padding in ((1, 1), "same")


def _needs_full_precision(input: Tensor, stride: tuple[int, ...]) -> bool:
    """Detect an input smaller than `stride`, whose bf16 gradient oneDNN leaves uninitialized."""
    return input.is_cpu and torch.is_autocast_enabled("cpu") and min(input.shape[-2:]) < max(stride)


def _should_use_winograd(input: Tensor, weight: Tensor, training: bool) -> bool:
    if not is_eager(input, weight) or not input.is_cpu:
        return False  # cuDNN has its own Winograd kernels.
    if not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        return False  # `embedding_bag` has generated kernels only for AVX.
    if input.ndim != 4 or weight.dtype != torch.float32:
        return False
    (batch_size, _, height, width), (outputs, inputs) = input.shape, weight.shape[:2]
    # The input transforms are amortized over channels, and the weight transform over pixels.
    if min(height, width) < 2 or batch_size * height * width < 256:
        return False
    if not torch.is_autocast_enabled("cpu"):
        return input.dtype == torch.float32 and min(outputs, inputs) >= 48
    # In bf16, the rounding error is five times that of nn.Conv2d: acceptable only in training.
    if not training or torch.get_autocast_dtype("cpu") != torch.bfloat16 or not _has_vector_bf16():
        return False
    tile_size = tiles.choose_tile_size(height, width)
    speedup = 9 * height * width / tiles.count_multiplications(height, width, tile_size)
    return input.dtype != torch.float64 and speedup * outputs * inputs / (outputs + inputs) > 150


@functools.cache
def _has_vector_bf16() -> bool:
    """Exclude AMX, whose multiplications are too cheap for Winograd's method to be faster."""
    return has_cpu_instructions("avx512_bf16") and not has_cpu_instructions("amx_bf16")


def winograd_conv2d(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute `conv2d(input, weight, bias, padding=1)` in the dtype of `input`, channels-last."""
    return _WinogradFunction.apply(input, weight, bias)


class _WinogradFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        tile_size = ctx.tile_size = tiles.choose_tile_size(*input.shape[2:])
        to_spectra, to_pixels = (tiles.Transform(tile_size, x) for x in ("inputs", "outputs"))
        kernels, scale = _to_nhwc(weight), tiles.WEIGHT_SCALE[tile_size]
        kernels = torch.div(kernels, scale, out=torch.empty_like(kernels, dtype=input.dtype))
        weight_spectra = tiles.build_weight_transform(tile_size, len(weight), input.dtype)(kernels)
        pixels, output = _to_nhwc(input), _allocate_channels_last(input, len(weight))
        bias = None if bias is None else bias.to(input.dtype)
        for chunk in tiles.iterate_chunks(pixels, tile_size):
            spectra = torch.bmm(chunk.read(pixels, to_spectra), weight_spectra.mT)
            chunk.write(spectra, to_pixels, output.permute(0, 2, 3, 1), bias)
        ctx.save_for_backward(input, weight, weight_spectra)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        """Compute the input gradient as a convolution of mirrored tiles.

        The weight gradient is derived from that convolution, so both use the same spectra.
        """
        input, weight, weight_spectra = ctx.saved_tensors
        needs_grad, tile_size = ctx.needs_input_grad, ctx.tile_size
        grad_bias = gradient.sum((0, 2, 3)) if needs_grad[2] else None
        if torch.is_grad_enabled() or not is_eager(gradient):  # a second derivative, or vmap
            grad = conv2d_input(input.shape, weight.to(input.dtype), gradient, padding=1)
            return grad, conv2d_weight(input, weight.shape, gradient, padding=1), grad_bias
        to_spectra = tiles.Transform(tile_size, "inputs", mirrored=True)
        to_pixels = tiles.Transform(tile_size, "outputs", mirrored=True)
        grad_input = _allocate_channels_last(input, input.shape[1]) if needs_grad[0] else None
        grad_weight = torch.zeros_like(weight) if needs_grad[1] else None
        to_kernels = tiles.build_weight_gradient_transform(tile_size, len(weight), input.dtype)
        pixels, grad_output = _to_nhwc(input), _to_nhwc(gradient)
        for chunk in tiles.iterate_chunks(pixels, tile_size):
            spectra = chunk.read(grad_output, to_spectra)
            if grad_input is not None:
                chunk.write(spectra.bmm(weight_spectra), to_pixels, grad_input.permute(0, 2, 3, 1))
            if grad_weight is not None:  # Chunks are accumulated in the dtype of `weight`.
                kernels = to_kernels(torch.bmm(spectra.mT, chunk.read(pixels, to_pixels)))
                kernels = kernels.unflatten(1, (3, 3)).permute(0, 3, 1, 2)
                grad_weight.add_(kernels, alpha=1 / tiles.WEIGHT_SCALE[tile_size])
        return grad_input, grad_weight, grad_bias


def _to_nhwc(input: Tensor) -> Tensor:
    return input.detach().permute(0, 2, 3, 1).contiguous()


def _allocate_channels_last(like: Tensor, channels: int) -> Tensor:
    shape = (len(like), channels, *like.shape[2:])
    return torch.empty(shape, dtype=like.dtype, memory_format=torch.channels_last)
