"""Language models, forward and backward: a decoder like Llama's, an encoder like BERT's, and a mixture of experts.

Losses are sums, not means, which keeps float16 gradients clear of underflow without a loss scale.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from pytest_accelsmoke.checks.workload.bench import Bench, Results

_EXPERTS, _CHOSEN = 4, 2


def _sizes(bench: Bench) -> tuple[int, int, int, int]:
    """The batch, the tokens of each sample, the width of the model, and its heads."""
    return (4, 256, 256, 4) if bench.is_large else (2, 16, 32, 2)


def decoder(bench: Bench) -> Results:
    batch, tokens, width, heads = _sizes(bench)
    vocabulary = bench.size(509, 61)
    ids = bench.integers(batch, tokens, high=vocabulary)
    table = bench.weight("the embedding", vocabulary, width)
    with bench.autocast():
        hidden = functional.embedding(ids, table) * math.sqrt(width)
        projected = functional.linear(_rms_norm(bench, hidden), bench.weight("attention", 3 * width, width))
        projected = projected.view(batch, tokens, 3, heads, -1).permute(2, 0, 3, 1, 4)
        queries, keys = _rotated(projected[:2]).unbind()
        attended = functional.scaled_dot_product_attention(queries, keys, projected[2], is_causal=True)
        hidden = hidden + attended.transpose(1, 2).reshape(batch, tokens, width)
        gate, up = functional.linear(hidden, bench.weight("the gate", 2 * width, width)).chunk(2, -1)
        logits = functional.linear(hidden + functional.silu(gate) * up, table)
    labels = functional.pad(ids, (0, 1), value=-100)[:, 1:]
    loss = functional.cross_entropy(logits.to(bench.storage).flatten(0, 1), labels.flatten(), reduction="sum")
    return {"the logits": logits, "the loss": loss, **bench.gradients(loss)}


def _rms_norm(bench: Bench, hidden: Tensor) -> Tensor:
    weight = bench.weight("RMS norm", hidden.shape[-1], mean=1)
    return hidden * torch.rsqrt(hidden.pow(2).mean(-1, keepdim=True) + 1e-6) * weight


def _rotated(heads: Tensor) -> Tensor:
    """Rotary positions."""
    tokens, size = heads.shape[-2:]
    frequencies = 1 / 100 ** (torch.arange(0, size, 2, device=heads.device) / size)
    angles = torch.arange(tokens, device=heads.device)[:, None] * frequencies
    angles = torch.cat((angles, angles), -1)
    first, second = heads.chunk(2, -1)
    return heads * angles.cos().to(heads.dtype) + torch.cat((-second, first), -1) * angles.sin().to(heads.dtype)


def encoder(bench: Bench) -> Results:
    """With biases, dropout, a padding mask, and attention that is spelled out."""
    batch, tokens, width, heads = _sizes(bench)
    hidden = bench.normal(batch, tokens, width)
    lengths = bench.integers(batch, 1, low=tokens // 2, high=tokens)
    is_token = torch.arange(tokens, device=bench.device) < lengths
    mask = torch.where(is_token, 0.0, -1e4)[:, None, None, :]
    with bench.autocast():
        norm = bench.weight("layer norm", width, mean=1), bench.weight("its bias", width)
        hidden = functional.layer_norm(hidden + bench.weight("positions", tokens, width), (width,), *norm)
        split = hidden.view(batch, tokens, heads, -1).transpose(1, 2)
        scores = split @ split.roll(1, 2).mT / math.sqrt(width) + mask
        attended = (scores.softmax(-1) @ split).transpose(1, 2).flatten(2)
        dense = bench.weight("a dense layer", width, width), bench.weight("the dense bias", width)
        hidden = functional.gelu(functional.linear(attended, *dense))
        hidden = functional.dropout(hidden, 0.1, training=not bench.is_one_graph)
        pooled = hidden[:, 0].tanh()
    loss = hidden.to(bench.storage).square().sum() + pooled.to(bench.storage).sum()
    return {"the hidden states": hidden, **bench.gradients(loss)}


def experts(bench: Bench) -> Results:
    """Routes each token to two of four experts, gathers the experts' tokens, and adds their results back."""
    batch, tokens, width, _ = _sizes(bench)
    count = batch * tokens
    hidden = bench.weight("the tokens", count, width)
    odds = (hidden @ bench.weight("the router", width, _EXPERTS)).sigmoid()
    # A bias for the choice alone, as DeepSeek's. Its gaps are so wide that no rounding changes which experts win.
    chosen = (odds.detach() + 2 * bench.ranks(count, _EXPERTS)).topk(_CHOSEN).indices
    shares = odds.gather(1, chosen)
    shares = shares / shares.sum(1, keepdim=True)
    slots = count * _CHOSEN
    order = (chosen.flatten() * slots + torch.arange(slots, device=bench.device)).sort().values % slots
    rows = order // _CHOSEN
    with bench.autocast():
        # Each expert has room for an equal number of tokens.
        dealt = hidden[rows].view(_EXPERTS, -1, width)
        answers = torch.bmm(dealt, bench.weight("the experts", _EXPERTS, width, width) * width).flatten(0, 1)
    answers = answers * shares.flatten().index_select(0, order)[:, None]
    mixed = torch.zeros_like(hidden).index_add(0, rows, answers)
    return {"the mixture": mixed, **bench.gradients(mixed.square().sum())}


def masks(bench: Bench) -> Results:
    """What models do around their layers: attention masks, positions, the experts' load and a cache of keys."""
    batch, tokens, width, _ = _sizes(bench)
    ids = bench.integers(batch, tokens, high=_EXPERTS * 2)
    places = torch.arange(tokens, device=bench.device)
    is_token = ids != 0
    positions = is_token.long().cumsum(1) - 1
    distances = places[None, :] - places[:, None]
    allowed = (places[None, :] <= places[:, None]) & (distances > -tokens // 2) & is_token[:, None]
    allowed = allowed | (distances == 0) | ~(distances >= -tokens)
    far = torch.full_like(distances, tokens // 4)
    buckets = torch.minimum(distances.abs(), far) + (distances > far) * (distances >= far) + (distances < 0)
    bias = (buckets + 1.0).log().masked_fill_(allowed[0], 0.0)
    load = ids.new_zeros(_EXPERTS * 2).scatter_add_(0, ids.flatten(), ids.new_ones(batch * tokens))
    order = bench.ranks(batch, tokens).long()
    cache = torch.zeros(2 * tokens, width, dtype=bench.storage, device=bench.device)
    cache.index_copy_(0, 2 * order[0], bench.normal(tokens, width))
    cache[1].fill_(cache[0, 0])
    cache[3].copy_(cache[2])
    return {
        "the positions": positions,
        "the mask": torch.stack((allowed.all(-1), allowed.any(-1))) & is_token.all(),
        "the bias": bias,
        "the load": load + torch.histc(ids.float(), _EXPERTS * 2, -0.5, _EXPERTS * 2 - 0.5).long(),
        "the shuffled scores": bench.normal(batch, tokens).scatter(1, order, bench.normal(batch, tokens)),
        "the cache": cache,
    }


def library_layers(bench: Bench) -> Results:
    """The fused layers that have no place above: torch's own RMS norm, and attention with a mask and with dropout."""
    batch, tokens, width, heads = _sizes(bench)
    hidden = bench.weight("the input", batch, tokens, width) * math.sqrt(tokens * width)
    if hasattr(functional, "rms_norm"):
        hidden = functional.rms_norm(hidden, [width], bench.weight("RMS norm", width, mean=1), 1e-6)
    queries = hidden.view(batch, tokens, heads, -1).transpose(1, 2).to(bench.dtype)
    keys, values = (bench.normal(*queries.shape).to(bench.dtype) for _ in range(2))
    bias = bench.normal(batch, heads, tokens, tokens).to(bench.dtype)
    attended = functional.scaled_dot_product_attention(queries, keys, values, bias)
    dropped = functional.scaled_dot_product_attention(queries.detach(), keys, values, dropout_p=0.1)
    return {"attention with dropout": dropped, **bench.gradients(attended.float().square().sum())}
