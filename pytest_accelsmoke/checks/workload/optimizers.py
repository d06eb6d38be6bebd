"""Gradient clipping and optimizer steps, in the forms that take different kernels."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer

from pytest_accelsmoke.checks.workload.bench import Bench, Results

# Steps so long that an error in one shows beside the weight. The epsilon keeps a step smooth in its gradient.
_ADAM: dict[str, Any] = {"lr": 0.5, "eps": 1e-2, "weight_decay": 0.1}


def single(bench: Bench) -> Results:
    return _stepped(bench, partial(AdamW, **_ADAM, foreach=False), clips=bench.is_one_graph)


def foreach(bench: Bench) -> Results:
    return _stepped(bench, partial(AdamW, **_ADAM, foreach=True), clips=True)


def coupled_decay(bench: Bench) -> Results:
    return _stepped(bench, partial(Adam, **_ADAM, foreach=False), partial(Adam, **_ADAM, foreach=True))


def momentum(bench: Bench) -> Results:
    return _stepped(bench, partial(SGD, lr=0.5, momentum=0.9, weight_decay=0.1, foreach=True), steps=2)


def fused(bench: Bench) -> Results:
    return _stepped(bench, partial(Adam, **_ADAM, fused=True), partial(AdamW, **_ADAM, fused=True))


def _stepped(
    bench: Bench, *optimizers: Callable[[list[Tensor]], Optimizer], clips: bool = False, steps: int = 1
) -> Results:
    width = bench.size(512, 16)
    weights = [bench.normal(width, width).requires_grad_(), bench.normal(2 * width + 5).requires_grad_()]
    for weight in weights:
        weight.grad = bench.normal(*weight.shape)
    if clips:
        torch.nn.utils.clip_grad_norm_(weights, width / 2, foreach=not bench.is_one_graph)
    for make in optimizers:
        optimizer = make(weights)
        for _ in range(steps):
            optimizer.step()
    return {"the matrix after the step": weights[0], "the vector after the step": weights[1]}
