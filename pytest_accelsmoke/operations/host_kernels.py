"""Float64 stand-ins for kernels that the host lacks, or whose saved tensors mean something else to each vendor.

Each takes a call's arguments by name, already on the host and widened. It returns what the kernel does, or raises.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pytest_accelsmoke.operations.calls import Operator

Arguments = dict[str, Any]
aten = torch.ops.aten

# Saved statistics may have been rounded to bfloat16.
_SAVED_STATISTICS_TOLERANCE = 0.02


def host_kernel(operator: Operator) -> Callable[[Arguments], Any]:
    """Return the function that repeats `operator` on the host."""
    if operator.name.startswith("aten._scaled_dot_product") and "for_cpu" not in operator.name:
        return _attention_backward if operator.family.endswith("_backward") else _attention
    if operator.is_builtin and (kernel := _KERNELS.get(operator.family)):
        return lambda arguments: kernel(operator, arguments)
    return lambda arguments: _call(_SAME_ARGUMENTS.get(operator.name, operator.function), operator, arguments)


def _call(function: Any, operator: Operator, arguments: Arguments) -> Any:
    positional = [value for name, value in arguments.items() if name not in operator.keywords]
    return function(*positional, **{name: value for name, value in arguments.items() if name in operator.keywords})


def _either(arguments: Arguments, name: str, other_name: str) -> Any:
    return arguments[name if name in arguments else other_name]


def _require(condition: object) -> None:
    if not condition:
        raise NotImplementedError


def _attention_terms(arguments: Arguments) -> tuple[Tensor, Tensor, Tensor, float]:
    """The weights that each query gives the keys; the keys and values, once for each query head; and the scale."""
    query, key, value = (arguments[name] for name in ("query", "key", "value"))
    key, value = (part.repeat_interleave(query.shape[1] // part.shape[1], 1) for part in (key, value))
    scale = arguments.get("scale")
    scale = 1 / math.sqrt(query.shape[-1]) if scale is None else scale
    scores = query @ key.mT * scale
    if arguments.get("attn_bias") is not None:
        scores = scores + arguments["attn_bias"]
    if arguments.get("is_causal"):
        _require(query.shape[-2] == key.shape[-2])  # Kernels differ in which corner the mask starts from.
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -math.inf)
    weights = scores.softmax(-1)
    _require(weights.isfinite().all())  # They also differ on a query that may see no key.
    return weights, key, value, scale


def _attention(arguments: Arguments) -> Tensor:
    weights, _, value, _ = _attention_terms(arguments)
    return weights @ value


def _attention_backward(arguments: Arguments) -> tuple[Tensor, ...]:
    weights, key, value, scale = _attention_terms(arguments)
    at_output = _either(arguments, "grad_out", "grad_out_")
    at_scores = weights * (at_output @ value.mT - (at_output * arguments["out"]).sum(-1, keepdim=True))
    at_key, at_value = (
        part.unflatten(1, (arguments["key"].shape[1], -1)).sum(2)
        for part in (at_scores.mT @ arguments["query"] * scale, weights.mT @ at_output)
    )
    gradients = (at_scores @ key * scale, at_key, at_value)
    return (*gradients, at_scores) if "grad_input_mask" in arguments else gradients


def _batch_norm_backward(operator: Operator, arguments: Arguments) -> Any:
    """Works the batch's statistics out again, since some vendors save the variance and others its inverse root."""
    values, epsilon = arguments["input"], _either(arguments, "eps", "epsilon")
    variance, mean = torch.var_mean(values, [0, *range(2, values.dim())], correction=0)
    return aten.native_batch_norm_backward(
        _either(arguments, "grad_out", "grad_output"),
        *(arguments[name] for name in ("input", "weight", "running_mean", "running_var")),
        mean,
        (variance + epsilon).rsqrt(),
        arguments.get("train", arguments.get("update", True)),
        epsilon,
        arguments.get("output_mask", [True] * 3),
    )


def _layer_norm_backward(operator: Operator, arguments: Arguments) -> Any:
    """Only where the saved `rstd` is what torch means by it: the inverse of the variance plus some small epsilon."""
    variance = arguments["input"].flatten(-len(arguments["normalized_shape"])).var(-1, correction=0).flatten()
    saved = arguments["rstd"].flatten() ** -2
    epsilon = (saved - variance).median().clamp(0, 1e-3)
    _require(torch.allclose(saved, variance + epsilon, rtol=_SAVED_STATISTICS_TOLERANCE, atol=0))
    return _call(operator.function, operator, arguments)


def _rms_norm(operator: Operator, arguments: Arguments) -> tuple[Tensor, Tensor]:
    values, weight = arguments["input"], arguments["weight"]
    _require(arguments["eps"] is not None)  # The default depends on the dtype.
    dimensions = list(range(-len(arguments["normalized_shape"]), 0))
    inverse = (values.square().mean(dimensions, keepdim=True) + arguments["eps"]).rsqrt()
    return values * inverse * (1 if weight is None else weight), inverse


def _rms_norm_backward(operator: Operator, arguments: Arguments) -> tuple[Tensor, Tensor]:
    shape, weight = list(arguments["normalized_shape"]), arguments["weight"]
    values, at_output = (arguments[name].reshape(-1, math.prod(shape)) for name in ("input", "grad_out"))
    inverse = arguments["rstd"].reshape(-1, 1)
    normalized = values * inverse
    at_normalized = at_output if weight is None else at_output * weight.flatten()
    at_input = inverse * (at_normalized - normalized * (at_normalized * normalized).mean(1, keepdim=True))
    return at_input.view(arguments["input"].shape), (at_output * normalized).sum(0).view(shape)


def _max_pool_backward(operator: Operator, arguments: Arguments) -> Any:
    """Only where the saved indices are torch's own kind. The host's kernel would write wherever others point."""
    values, indices = arguments["self"], arguments["indices"]
    window = (arguments[name] for name in ("kernel_size", "stride", "padding", "dilation", "ceil_mode"))
    largest, _ = aten.max_pool2d_with_indices(values, *window)
    _require(torch.equal(values.flatten(-2).gather(-1, indices.flatten(-2)), largest.flatten(-2)))
    return _call(operator.function, operator, arguments)


def _dropout_backward(operator: Operator, arguments: Arguments) -> Any:
    _require(arguments["mask"].dtype is torch.bool)  # Ascend packs eight elements into a byte.
    return _call(operator.function, operator, arguments)


def _integer_product(operator: Operator, arguments: Arguments) -> Any:
    return (arguments["self"].double() @ arguments["mat2"].double()).int()


def _scaled_product(operator: Operator, arguments: Arguments) -> Any:
    """Only with a scale for each tensor or each row, and a result that is not scaled again."""
    left, right, bias = arguments["self"], arguments["mat2"], arguments.get("bias")
    left_scale, right_scale = arguments["scale_a"], arguments["scale_b"]
    _require(left_scale.numel() == right_scale.numel() == 1 or left_scale.shape == (len(left), 1))
    _require(arguments.get("scale_result") is None and not arguments.get("use_fast_accum"))
    return (left * left_scale) @ (right * right_scale) + (0 if bias is None else bias)


def _grouped_product(operator: Operator, arguments: Arguments) -> Any:
    """Only for rows that are dealt out to experts. Rows past the last group would be left uninitialised."""
    rows, experts, ends = arguments["self"], arguments["mat2"], arguments["offs"].tolist()
    _require((rows.dim(), experts.dim()) == (2, 3) and ends[-1] == len(rows) and arguments.get("bias") is None)
    return torch.cat([part @ expert for part, expert in zip(rows.tensor_split(ends[:-1]), experts, strict=True)])


# Kernels of one vendor, and the operator that does the same on the host from the same leading arguments.
_SAME_ARGUMENTS = {
    "aten.cudnn_batch_norm.default": aten.native_batch_norm.default,
    "aten.miopen_batch_norm.default": aten.native_batch_norm.default,
    "aten.convolution_overrideable.default": aten.convolution.default,
}
# By family.
_KERNELS: dict[str, Callable[[Operator, Arguments], Any]] = {
    "batch_norm_backward": _batch_norm_backward,
    "layer_norm_backward": _layer_norm_backward,
    "rms_norm": _rms_norm,
    "rms_norm_backward": _rms_norm_backward,
    "max_pool2d_backward": _max_pool_backward,
    "dropout_backward": _dropout_backward,
    "int_mm": _integer_product,
    "scaled_mm": _scaled_product,
    "grouped_mm": _grouped_product,
}
