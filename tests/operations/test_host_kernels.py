"""The stand-ins for kernels that only a GPU has, against autograd on the plain operations."""

import pytest
import torch
from torch.nn import functional

from pytest_accelsmoke.operations.calls import Call, describe
from pytest_accelsmoke.operations.replay import CannotReplay, Replay

aten = torch.ops.aten
UNUSED = torch.zeros(1)


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(sum(shape))).requires_grad_()


def replayed(operator, **given):
    """Arguments that are not given, and have no default, are such that a stand-in must not read."""
    needed = {argument.name: UNUSED for argument in operator._schema.arguments if not argument.has_default_value()}
    names = [argument.name for argument in operator._schema.arguments]
    arguments = {name: (needed | given)[name] for name in names if name in needed | given}
    with torch.no_grad():
        return Replay(Call(describe(operator), (), arguments)).run()


@pytest.mark.parametrize("kernel", ["flash", "efficient", "cudnn"])
@pytest.mark.parametrize(("is_causal", "scale", "key_heads"), [(True, None, 4), (False, 0.3, 2)])
def test_attention(kernel, is_causal, scale, key_heads):
    query, key, value = normal(2, 4, 5, 8), normal(2, key_heads, 5, 8), normal(2, key_heads, 5, 6)
    bias = None if is_causal or kernel == "flash" else normal(2, 4, 5, 5)
    out = functional.scaled_dot_product_attention(query, key, value, bias, 0.0, is_causal, scale=scale, enable_gqa=True)
    at_out = normal(*out.shape) + 1
    wanted = [query, key, value] + ([bias] if bias is not None and kernel == "efficient" else [])
    given = {"query": query, "key": key, "value": value, "attn_bias": bias, "is_causal": is_causal, "scale": scale}
    saved = {"grad_out": at_out, "grad_out_": at_out, "out": out, "grad_input_mask": [True] * 3 + [len(wanted) == 4]}
    name = f"_scaled_dot_product_{kernel}_attention"

    torch.testing.assert_close(replayed(getattr(aten, name).default, **given), [out])
    gradients = replayed(getattr(aten, f"{name}_backward").default, **given, **saved)
    torch.testing.assert_close(gradients, list(torch.autograd.grad(out, wanted, at_out)))


def test_attention_on_which_kernels_differ_is_not_repeated():
    query, key, operator = normal(1, 1, 3, 8), normal(1, 1, 5, 8), aten._scaled_dot_product_efficient_attention.default
    for unusual in ({"is_causal": True, "attn_bias": None}, {"attn_bias": torch.full((3, 5), -torch.inf)}):
        with pytest.raises(CannotReplay):
            replayed(operator, query=query, key=key, value=key, **unusual)


@pytest.mark.parametrize("name", ["cudnn_batch_norm_backward", "miopen_batch_norm_backward"])
def test_batch_norm_backward_ignores_what_the_vendor_saved(name):
    values, weight, bias, at_out = normal(4, 3, 5, 5), normal(3), normal(3), normal(4, 3, 5, 5).cos()
    out = functional.batch_norm(values, None, None, weight, bias, training=True, eps=1e-3)
    given = {"input": values, "grad_output": at_out, "weight": weight, "running_mean": None, "running_var": None}

    gradients = replayed(getattr(aten, name).default, **given, epsilon=1e-3)

    torch.testing.assert_close(gradients, list(torch.autograd.grad(out, (values, weight, bias), at_out)))


def test_fused_rms_norm():
    values, weight, at_out = normal(2, 3, 8), normal(8), normal(2, 3, 8).cos()
    expected = functional.rms_norm(values, [8], weight, 1e-3)
    given = {"input": values, "normalized_shape": [8], "weight": weight}

    out, inverse = replayed(aten._fused_rms_norm.default, **given, eps=1e-3)
    saved = {"grad_out": at_out, "rstd": inverse, "output_mask": [True, True]}
    gradients = replayed(aten._fused_rms_norm_backward.default, **given, **saved)

    torch.testing.assert_close([out, *gradients], [expected, *torch.autograd.grad(expected, (values, weight), at_out)])


def test_saved_tensors_of_a_vendors_own_kind_are_not_trusted():
    values = normal(1, 2, 4, 4)
    pooling = {"kernel_size": [2, 2], "stride": [2, 2], "padding": [0, 0], "dilation": [1, 1], "ceil_mode": False}
    pooling |= {"grad_output": normal(1, 2, 2, 2), "self": values, "indices": torch.full((1, 2, 2, 2), 1 << 40)}
    norm = {"grad_out": values, "input": values, "normalized_shape": [4], "weight": None, "bias": None}
    norm |= {"mean": values.mean(3), "rstd": values.var(3, correction=0), "output_mask": [True, False, False]}
    dropout = {"grad_output": normal(8), "mask": torch.ones(1, dtype=torch.uint8), "scale": 2.0}

    for operator, given in [
        (aten.max_pool2d_with_indices_backward, pooling),
        (aten.native_layer_norm_backward, norm),
        (aten.native_dropout_backward, dropout),
    ]:
        with pytest.raises(CannotReplay):
            replayed(operator.default, **given)
