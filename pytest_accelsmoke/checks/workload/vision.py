"""Convolutional nets, forward and backward."""

import torch
from torch.nn import functional

from pytest_accelsmoke.checks.workload.bench import Bench, Results

_CLASSES = 10


def _sizes(bench: Bench) -> tuple[int, int, int]:
    """The batch, the channels, and the side of an image."""
    return (8, 32, 32) if bench.is_large else (2, 8, 8)


def resnet(bench: Bench) -> Results:
    batch, channels, side = _sizes(bench)
    images = bench.weight("the images", batch, channels, side, side) * side
    statistics = bench.normal(channels), bench.normal(channels, scale=0.1, mean=1)
    with bench.autocast():
        features = functional.conv2d(images, bench.weight("the convolution", channels, channels, 3, 3), padding=1)
        norm = bench.weight("batch norm", channels, mean=1), bench.weight("its bias", channels)
        features = functional.batch_norm(features, *statistics, *norm, training=True)
        # Rounding moves values across the corners of ReLU and of a maximum, and so changes a whole graph's gradients.
        if bench.is_one_graph:
            features = functional.avg_pool2d(functional.silu(features), 2)
        else:
            features = functional.max_pool2d(features.relu() + functional.hardtanh(features, 0, 2), 3, 2, 1)
        pooled = functional.adaptive_avg_pool2d(features, 1).flatten(1)
    labels = bench.integers(batch, high=min(_CLASSES, channels))
    loss = functional.cross_entropy(pooled.to(bench.storage), labels) * features.numel()
    return {"the features": features, **bench.gradients(loss / 16)}


def mobile_net(bench: Bench) -> Results:
    """Strided and depthwise convolutions with channels last, group norm, and upsampling as in a U-Net."""
    batch, channels, side = _sizes(bench)
    images = bench.normal(batch, 3, 2 * side, 2 * side).contiguous(memory_format=torch.channels_last)
    with bench.autocast():
        stem = bench.weight("the stem", channels, 3, 4, 4), bench.weight("its bias", channels)
        features = functional.hardswish(functional.conv2d(images, *stem, stride=2, padding=1))
        depthwise = bench.weight("the depthwise convolution", channels, 1, 3, 3)
        features = functional.conv2d(features, depthwise, padding=1, groups=channels)
    norm = bench.weight("group norm", channels, mean=1), bench.weight("the norm's bias", channels)
    features = functional.group_norm(features.float().contiguous(), 4, *norm)
    features = features * functional.hardsigmoid(functional.avg_pool2d(features, side))
    features = functional.interpolate(features, scale_factor=2)
    loss = functional.mse_loss(features, bench.normal(*features.shape), reduction="sum")
    return {"the features": features, **bench.gradients(loss / side)}
