"""Kernels that only a GPU has, and the ways in which healthy kernels do not repeat."""

import math
import random

import torch

from simulated_device.tensors import tensors_in

_order = random.SystemRandom()


def reorder_sums(result, chance=_order):
    """As when threads add in another order: the last bit of some elements is left to chance."""
    for tensor in tensors_in(result):
        if tensor.dtype == torch.float32 and tensor.numel():
            place = tuple(chance.randrange(size) for size in tensor.shape)
            # A sum that leaves its last bit clear may be one of integers, which no order rounds.
            if tensor.view(torch.int32)[place] & 1:
                tensor.view(torch.int32)[place] -= 1


def efficient_attention(query, key, value, bias, compute_log_sumexp, dropout_p=0.0, is_causal=False, *, scale=None):
    """The sums are padded to a multiple of 32 queries, and the padding is never written (ATen's attention.cu)."""
    flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    output, sums = flash(query, key, value, dropout_p, is_causal, attn_mask=bias, scale=scale)
    padded = torch.full((*sums.shape[:2], math.ceil(sums.shape[2] / 32) * 32 + 32), _order.random())
    padded[..., : sums.shape[2]] = sums
    return output, padded, torch.tensor(_order.getrandbits(30)), torch.tensor(0)


def efficient_attention_backward(
    at_output, query, key, value, bias, output, sums, seed, offset, dropout_p, wanted, is_causal=False, *, scale=None
):
    flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
    sums = sums[..., : query.shape[2]].contiguous()
    return *flash(at_output, query, key, value, output, sums, dropout_p, is_causal, attn_mask=bias, scale=scale), None


# By name in aten. Each takes and returns host tensors.
CUDA_ONLY = {
    "_scaled_dot_product_efficient_attention": efficient_attention,
    "_scaled_dot_product_efficient_attention_backward": efficient_attention_backward,
}


def fuse_attention(library):
    """Choose the fused kernel where a GPU would. torch's own choice is missing from a CPU build."""
    aten = torch.ops.aten

    def attend(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False):
        is_plain = query.dim() == 4 and query.shape == key.shape == value.shape and query.dtype != torch.float64
        has_plain_mask = attn_mask is None or (attn_mask.dtype == query.dtype and not attn_mask.requires_grad)
        if is_plain and has_plain_mask and not dropout_p:
            fused = aten._scaled_dot_product_efficient_attention
            return fused(query, key, value, attn_mask, True, 0.0, is_causal, scale=scale)[0]
        unfused = aten.scaled_dot_product_attention.default.decompose
        return unfused(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)

    library.impl("scaled_dot_product_attention", attend, "AutogradCUDA")
