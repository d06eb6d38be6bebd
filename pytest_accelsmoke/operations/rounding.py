"""Healthy accelerators round the float32 inputs of a product to fewer bits."""

import sys
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from pytest_accelsmoke.operations.calls import Call, Operator
from pytest_accelsmoke.operations.names import PRODUCT_KINDS

# TF32 and Ascend's HF32 keep about as many bits as float16.
_SETTINGS = {"tf32": "float16", "bf16": "bfloat16"}
# From torch 2.9. It is several times faster than `torch.backends`, and a recording asks at each product.
_precision_of = getattr(torch._C, "_get_fp32_precision_getter", None)
_dtype_of = attrgetter("dtype")


def rounding_of(call: Call) -> str | None:
    """The dtype whose tolerance this float32 product deserves, if not its own."""
    if call.operator.kind not in PRODUCT_KINDS:
        return None
    return product_rounding(call.operator, call.inputs, call.device.partition(":")[0])


def product_rounding(operator: Operator, inputs: list[Tensor], device_type: str) -> str | None:
    """As `rounding_of`, for an operator that is a product."""
    if torch.float32 not in map(_dtype_of, inputs):
        return None
    is_convolution = operator.kind == "convolution"
    backends: Any = torch.backends
    if device_type == "cpu":
        return _SETTINGS.get(_precision_of("mkldnn", "conv" if is_convolution else "matmul")) if _precision_of else None
    if device_type == "cuda":
        uses_cudnn = is_convolution or "cudnn" in operator.name
        return _setting(getattr(backends.cudnn, "conv", backends.cudnn) if uses_cudnn else backends.cuda.matmul)
    if device_type == "npu":
        npu = sys.modules["torch_npu"].npu if "torch_npu" in sys.modules else None
        return "float16" if npu is None or _ascend_rounds(npu, is_convolution) else None
    if device_type == "xla":
        return None if sys.modules["torch_xla.runtime"].device_type() == "CPU" else "bfloat16"
    return "bfloat16" if device_type == "tpu" else None


def _setting(backend: Any) -> str | None:
    # From torch 2.9, reading the older flag raises if the newer one was set.
    if (precision := getattr(backend, "fp32_precision", None)) is not None:
        return _SETTINGS.get(precision)
    return "float16" if getattr(backend, "allow_tf32", False) else None


def _ascend_rounds(npu: Any, is_convolution: bool) -> bool:
    try:
        return bool((npu.conv if is_convolution else npu.matmul).allow_hf32 or not npu.utils.is_support_inf_nan())
    except AttributeError:  # Wheels for the first generation cannot be asked, and it always rounds.
        return True
