"""CPU versions of the five kernels of SyncBatchNorm, which torch has only for GPUs.

The rest of SyncBatchNorm is torch's own code.
"""

import torch
from torch import Tensor

from .._compat.patches import replace

_libraries: list[torch.library.Library] = []
"""Holds the library of the kernels, since they stay registered only as long as it lives."""


def install() -> None:
    """Registers the kernels, and turns off DDP's check that a SyncBatchNorm is on a GPU."""
    library = torch.library.Library("aten", "IMPL")
    _libraries.append(library)
    library.impl("batch_norm_stats", _stats, "CPU")
    library.impl("batch_norm_gather_stats_with_counts", _gather_stats, "CPU")
    library.impl("batch_norm_elemt", _normalize, "CPU")
    library.impl("batch_norm_backward_reduce", _backward_sums, "CPU")
    library.impl("batch_norm_backward_elemt", _backward, "CPU")
    model = torch.nn.parallel.DistributedDataParallel
    replace(model, "_passing_sync_batchnorm_handle", lambda _: lambda *args: None)


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _by_channel(values: Tensor, batch: Tensor) -> Tensor:
    return values.view(-1, *[1] * (batch.dim() - 2))


def _all_but_channels(batch: Tensor) -> list[int]:
    return [0, *range(2, batch.dim())]


def _stats(batch: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(_wide(batch), _all_but_channels(batch), correction=0)
    return mean, (variance + eps).rsqrt()


def _gather_stats(
    batch: Tensor,
    means: Tensor,
    inverse_deviations: Tensor,
    running_mean: Tensor | None,
    running_variance: Tensor | None,
    momentum: float,
    eps: float,
    counts: Tensor,
) -> tuple[Tensor, Tensor]:
    total = _wide(counts).sum()
    shares = (_wide(counts) / total)[:, None]
    mean = (means * shares).sum(0)
    variances = inverse_deviations**-2 - eps
    variance = ((variances + (means - mean) ** 2) * shares).sum(0)
    if running_mean is not None and running_variance is not None:
        # The writes go through `data`, since autograd does not count the real kernel's as changes.
        running_mean.data.lerp_(mean.to(running_mean.dtype), momentum)
        unbiased = variance * total / (total - 1)
        running_variance.data.lerp_(unbiased.to(running_variance.dtype), momentum)
    return mean, (variance + eps).rsqrt()


def _normalize(
    batch: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    inverse_deviation: Tensor,
    eps: float,
) -> Tensor:
    scale = inverse_deviation if weight is None else inverse_deviation * weight
    result = (batch - _by_channel(mean, batch)) * _by_channel(scale, batch)
    return (result if bias is None else result + _by_channel(bias, batch)).to(batch.dtype)


def _backward_sums(
    gradient: Tensor,
    batch: Tensor,
    mean: Tensor,
    inverse_deviation: Tensor,
    weight: Tensor | None,
    *_: bool,
) -> tuple[Tensor, ...]:
    plain = _wide(gradient).sum(_all_but_channels(batch))
    centred = (gradient * (batch - _by_channel(mean, batch))).sum(_all_but_channels(batch))
    dtype = plain.dtype if weight is None else weight.dtype
    return plain, centred, (centred * inverse_deviation).to(dtype), plain.to(dtype, copy=True)


def _backward(
    gradient: Tensor,
    batch: Tensor,
    mean: Tensor,
    inverse_deviation: Tensor,
    weight: Tensor | None,
    plain_sum: Tensor,
    centred_sum: Tensor,
    counts: Tensor,
) -> Tensor:
    total = counts.sum()
    slope = _by_channel(centred_sum / total * inverse_deviation**2, batch)
    explained = _by_channel(plain_sum / total, batch) + (batch - _by_channel(mean, batch)) * slope
    scale = inverse_deviation if weight is None else inverse_deviation * weight
    return ((gradient - explained) * _by_channel(scale, batch)).to(batch.dtype)
