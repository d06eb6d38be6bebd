"""Quantized layers: which tensors make up one, and the shape of the weight that they stand for."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pytest_accelsmoke.checkpoints.findings import Damage, finding
from pytest_accelsmoke.checkpoints.formats.opening import as_sizes, reading
from pytest_accelsmoke.checkpoints.formats.torch_file import first_bytes
from pytest_accelsmoke.checkpoints.keys import fold, listed
from pytest_accelsmoke.checkpoints.tensors import Checkpoint, Shape, Tensor
from pytest_accelsmoke.dtypes import DTYPES
from pytest_accelsmoke.errors import InputError
from pytest_accelsmoke.results import Finding

# The values of `quant_method` whose layout is known here.
METHODS = ("bitsandbytes", "gptq", "awq", "fp8", "fbgemm_fp8", "compressed-tensors", "mxfp4")

_PART = re.compile(
    r"(?P<module>.+?)\.(?P<part>weight|q(weight|zeros)|scales|g_idx|SCB|(input|activation)(_global)?_scale(_ub)?"
    r"|weight_(packed|shape|zero_point|g_idx|format|global_scale|scale(_inv|_2)?)"
    r"|weight\.((nested_)?(absmax|quant_map)|quant_state\.\w+))"
    r"|(?P<fused>.+_proj)_(?P<fused_part>blocks|scales)"
)
_CACHE_SCALE = re.compile(r"\.([qkv]|kv|prob|weight|input)_(scale|zero_point)$")
# A part that shows a scheme, with the parts that must then be there too.
_NEEDS = {
    "qweight": (),
    "qzeros": ("qweight", "scales"),
    "weight_packed": ("weight_scale",),
    "weight_shape": ("weight_packed",),
    "weight.absmax": ("weight", "weight.quant_map", "weight.quant_state"),
    "weight.quant_state": ("weight", "weight.absmax", "weight.quant_map"),
    "weight.nested_absmax": ("weight.nested_quant_map",),
    "weight.nested_quant_map": ("weight.nested_absmax",),
    "weight_format": ("SCB",),
    "SCB": ("weight",),
    "weight_scale_inv": ("weight",),
    "blocks": ("scales",),
}


@dataclass
class QuantizedLayer:
    # The parameter that it stands for, and the key of each of its parts.
    parameter: str
    keys: dict[str, str]

    @property
    def has_scales(self) -> bool:
        return any("scale" in part or part in ("SCB", "weight.absmax") for part in self.keys)


def quantized_layers(weights: dict[str, Tensor]) -> list[QuantizedLayer]:
    """Group the keys of each layer whose weight is packed, or is of an integer or an 8-bit type."""
    groups: dict[str, dict[str, str]] = defaultdict(dict)
    for name in weights:
        if match := _PART.fullmatch(name):
            part = re.sub(r"(?<=quant_state)\..*", "", match["part"] or match["fused_part"])
            groups[match["fused"] or f"{match['module']}.weight"][part] = name

    def is_quantized(keys: dict[str, str]) -> bool:
        if "weight" in keys and len(weights[keys["weight"]].shape) > 1 and weights[keys["weight"]].dtype.size == 1:
            return True
        return bool(keys.keys() & _NEEDS.keys())

    return [QuantizedLayer(parameter, keys) for parameter, keys in groups.items() if is_quantized(keys)]


def check_quantized(weights: dict[str, Tensor], need_scales: bool = False) -> Iterator[Finding]:
    """Find the layers that lack a part which their scheme needs, or which the same layer has at another depth."""
    layers = quantized_layers(weights)
    usual: dict[str, set[str]] = defaultdict(set)
    for layer in layers:
        usual[_role(layer)] |= layer.keys.keys() & {"weight_scale", "weight_scale_inv", "scales", "qzeros"}
    lacking = []
    for layer in layers:
        needed = {part for own in layer.keys for part in _NEEDS.get(own, ())}
        # Layers of one role may have different schemes, so only one with no scale at all is compared.
        needed |= set() if layer.has_scales else usual[_role(layer)]
        if need_scales and not layer.has_scales and not needed - layer.keys.keys():
            needed.add("weight_scale")
        needed |= usual[_role(layer)] & {"qzeros"} if "qweight" in layer.keys else set()
        stem = layer.parameter.removesuffix("weight") if layer.parameter.endswith(".weight") else f"{layer.parameter}_"
        lacking += [stem + part for part in needed - layer.keys.keys()]
    if lacking:
        yield finding("broken-quantization", f"there is no {listed(fold(lacking, weights))}", tensor=min(lacking))


def _role(layer: QuantizedLayer) -> str:
    return re.sub(r"\.\d+\.", ".", layer.parameter)


def method_of(settings: dict[str, Any]) -> str:
    """Name the method of a `quantization_config`. The first releases with bitsandbytes wrote none."""
    is_bitsandbytes = settings.get("load_in_4bit") or settings.get("load_in_8bit")
    return str(settings.get("quant_method") or ("bitsandbytes" if is_bitsandbytes else "unknown")).lower()


def unquantized(checkpoint: Checkpoint, settings: Any, config: Path) -> dict[str, Tensor]:
    """Return the weights with one plain tensor for each quantized layer, and note where they and the config part."""
    weights, findings = dict(checkpoint.weights), checkpoint.findings
    layers = quantized_layers(weights)
    if not isinstance(settings, dict) or not settings:
        # Without scales, an 8-bit weight is only cast on load.
        if not (layers := [layer for layer in layers if layer.has_scales]):
            return weights
        detail = f"{listed(fold([layer.parameter for layer in layers]), 3)} are, and {config.name} does not say so"
        raise Damage.of(finding("quantization-mismatch", detail, config))
    if (method := method_of(settings)) not in METHODS:
        raise InputError(f"{config} is quantized with {method}, whose layout is not known here; use --model")
    if not layers and not checkpoint.opaque and settings.get("quantization_status", "compressed") == "compressed":
        detail = f"{config.name} says {method}, and no weight is quantized"
        findings.append(finding("quantization-mismatch", detail, config))
    else:
        checkpoint.could_not_check(f"whether the library and the device for {method} are there")
    if broken := list(check_quantized(weights, need_scales=True)):
        raise Damage.of(broken[0])
    for layer in layers:
        shape = unpacked_shape(layer, checkpoint.weights, settings)
        for name in layer.keys.values():
            del weights[name]
        weights[layer.parameter] = Tensor(DTYPES["float32"], shape, ())
    # What is left of these are the scales of a key-value cache, or of layers that are quantized only as they run.
    return {name: tensor for name, tensor in weights.items() if not _CACHE_SCALE.search(name)}


def unpacked_shape(layer: QuantizedLayer, weights: dict[str, Tensor], settings: dict[str, Any]) -> Shape:
    """Return the shape that the layer's weight has in the unquantized model."""
    parts = {part: weights[name] for part, name in layer.keys.items()}
    blocks = next(iter(parts.values())).blocks
    if not blocks and parts.keys() & {"weight.quant_state", "weight_shape"}:
        raise InputError("the shapes of these quantized weights are among their values; merge the checkpoint first")
    with reading(blocks[0].storage.path if blocks else Path(layer.parameter)):
        if "weight.quant_state" in parts:
            return as_sizes(json.loads(first_bytes(parts["weight.quant_state"].blocks[0]))["shape"])
        if "weight_shape" in parts:
            stored, size = first_bytes(parts["weight_shape"].blocks[0]), parts["weight_shape"].dtype.size
            return tuple(int.from_bytes(stored[at : at + size], "little") for at in range(0, len(stored), size))
        if "weight_packed" in parts:  # Two 4-bit floats in each byte.
            *leading, last = parts["weight_packed"].shape
            return (*leading, 2 * last)
        if "blocks" in parts:
            experts, outputs, groups, packed = parts["blocks"].shape
            return (experts, 2 * groups * packed, outputs)
        if "qweight" not in parts:
            return parts["weight"].shape
        (rows, columns), bits = parts["qweight"].shape, settings.get("bits", 4)
        if method_of(settings) == "gptq":
            return (columns, parts["g_idx"].numel if "g_idx" in parts else rows * 32 // bits)
        if str(settings.get("version", "gemm")).lower() == "gemv":
            return (rows, columns * 32 // bits)
        return (columns * 32 // bits, rows)
