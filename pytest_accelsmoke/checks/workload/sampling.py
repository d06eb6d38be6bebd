"""Random numbers, and the choice of a next token."""

import torch

from pytest_accelsmoke.checks.workload.bench import Bench, Results


def sampling(bench: Bench) -> Results:
    rows, vocabulary = bench.size(256, 8), bench.size(1024, 64)
    logits = bench.normal(rows, vocabulary)
    odds = (logits - logits.amax(1, keepdim=True)).exp()
    odds /= odds.sum(1, keepdim=True)
    return {
        "the likeliest tokens": logits.argmax(1),
        "the sampled tokens": torch.multinomial(odds, 1),
        "normal noise": torch.randn(rows, vocabulary, device=bench.device),
        "uniform noise": torch.rand(rows, vocabulary, device=bench.device),
        "random tokens": torch.randint(vocabulary, (rows, vocabulary), device=bench.device),
    }
