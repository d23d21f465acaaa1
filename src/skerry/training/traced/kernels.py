"""Replacements for the kernels that vmap batches inefficiently. Each is written for one owner."""

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

aten = torch.ops.aten


def _compute_mm(a: Tensor, b: Tensor) -> Tensor:
    return a * b if a.shape[1] == 1 else a @ b


def _compute_addmm(bias: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    if beta != 1 or alpha != 1:
        return torch.addmm(bias, a, b, beta=beta, alpha=alpha)
    return _compute_mm(a, b) + bias


def _compute_mse_backward(gradient: Tensor, output: Tensor, y: Tensor, reduction: int) -> Tensor:
    scale = 2 / output.numel() if reduction == 1 else 2
    return torch.addcmul(torch.zeros((), device=y.device), gradient, output - y, value=scale)


# Under vmap a convolution has a group for each owner, which is slow, so these use matrix products.


def _compute_convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
    if not _is_standard_convolution(*options):
        return aten.convolution(x, weight, bias, *options)
    windows = _unfold_windows(_pad_input(x, *options), weight, *options)
    output = weight.flatten(1) @ windows.reshape(weight.shape[1:].numel(), -1)
    output = output if bias is None else output + bias[:, None]
    return output.unflatten(1, windows.shape[weight.ndim - 1 :]).transpose(0, 1)


def _compute_convolution_backward(gradient: Tensor, x: Tensor, weight: Tensor, *rest: Any) -> Any:
    _, *options, output_mask = rest
    if not _is_standard_convolution(*options):
        return aten.convolution_backward(gradient, x, weight, *rest)
    padded, gradient = _pad_input(x, *options), gradient.transpose(0, 1).flatten(1)
    windows = _unfold_windows(padded, weight, *options)
    input_gradient = None
    if output_mask[0]:
        window_gradient = (weight.flatten(1).T @ gradient).view(windows.shape)
        input_gradient = gradient.new_zeros(padded.transpose(0, 1).shape).transpose(0, 1)
        targets = _unfold_windows(input_gradient, weight, *options)
        for offset in product(*map(range, weight.shape[2:])):
            index: Any = (slice(None), *offset)
            targets[index].add_(window_gradient[index])
        for axis, amount in enumerate(options[1], 2):
            input_gradient = input_gradient.narrow(axis, amount, x.shape[axis])
    weight_gradient = gradient @ windows.reshape(-1, gradient.shape[1]).T
    return input_gradient, weight_gradient.view(weight.shape), gradient.sum(1)


def _is_standard_convolution(
    stride: Any, padding: Any, dilation: Any, transposed: bool, _: Any, groups: int
) -> bool:
    return groups == 1 and not transposed and len(stride) == len(padding) == len(dilation)


def _pad_input(x: Tensor, stride: list[int], padding: list[int], *_: Any) -> Tensor:
    amounts = [amount for amount in reversed(padding) for _ in range(2)]
    return functional.pad(x, amounts) if any(padding) else x


def _unfold_windows(
    x: Tensor, weight: Tensor, stride: list[int], _: Any, dilation: list[int], *__: Any
) -> Tensor:
    """Return a view of `x` with axes channel, kernel offsets, example and output positions."""
    axes = weight.ndim - 2
    for axis, (size, step, spacing) in enumerate(
        zip(weight.shape[2:], stride, dilation, strict=True), 2
    ):
        x = x.unfold(axis, spacing * (size - 1) + 1, step)[..., ::spacing]
    return x.permute(1, *range(2 + axes, 2 + 2 * axes), 0, *range(2, 2 + axes))


KERNEL_OVERRIDES: dict[Any, Callable[..., Any]] = {
    aten.view.default: torch.reshape,
    aten._unsafe_view.default: torch.reshape,
    aten.mm.default: _compute_mm,
    aten.addmm.default: _compute_addmm,
    aten.relu.default: partial(torch.clamp_min, min=0),
    aten.mse_loss_backward.default: _compute_mse_backward,
    aten.convolution.default: _compute_convolution,
    aten.convolution_backward.default: _compute_convolution_backward,
}
