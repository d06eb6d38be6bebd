"""What a merge will write: the name and the dtype of each tensor, the files' names, and the config."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pytest_accelsmoke.checkpoints.adapters import ADAPTER_CONFIG, PEFT_PREFIX, adapter_names, saved_keys
from pytest_accelsmoke.checkpoints.causes import is_adapter
from pytest_accelsmoke.checkpoints.config_files import (
    CONFIG,
    find_config_files,
    is_saved_adapter,
    read_config,
    untied,
    with_dtype,
)
from pytest_accelsmoke.checkpoints.formats.file_names import is_loaders_name
from pytest_accelsmoke.checkpoints.keys import fold, listed, without_wrappers
from pytest_accelsmoke.checkpoints.merge_prefixes import without_given_prefix, without_own_prefix
from pytest_accelsmoke.checkpoints.model_names import model_names
from pytest_accelsmoke.checkpoints.quantization import METHODS, method_of, quantized_layers
from pytest_accelsmoke.checkpoints.tensors import Checkpoint, Tensor
from pytest_accelsmoke.checkpoints.values import CASTABLE
from pytest_accelsmoke.dtypes import DTYPES
from pytest_accelsmoke.errors import InputError
from pytest_accelsmoke.text import counted

ADAPTER_STEM = "adapter_model"
USUAL_DTYPE = "float32"

_OUTPUT_EMBEDDING = re.compile(r"(^|\.)(lm_head|embed_out|proj_out|predictions\.decoder)\.weight$")
# These choose a token's experts by differences that 16 bits would lose, so transformers keeps them in float32.
_ROUTING_BIAS = re.compile(r"\.(e_score_correction_bias|expert_bias)$")


@dataclass
class MergeOptions:
    # None for fp32, or in a quantized model for the dtypes that it has.
    dtype: str | None = None
    max_shard_bytes: int = 5 * 10**9
    untie: bool = False
    overwrite: bool = False
    weights_only: bool = False
    strip_prefix: str | None = None
    keep_prefix: bool = False
    variant: str | None = None
    allow_zeros: bool = False
    # The model that the source, a LoRA adapter, is added to.
    base: Path | None = None


@dataclass
class Plan:
    # The start of the output files' names, which is where the model's library looks.
    stem: str
    dtype: str | None
    config_files: dict[str, Path]
    # The config to write, if it is not the source's.
    new_config: dict[str, Any] | None = None
    # The output's tensors, and for each name in the source the output names that get its values.
    tensors: dict[str, Tensor] = field(default_factory=dict)
    targets: dict[str, list[str]] = field(default_factory=dict)
    dropped_ties: dict[str, str] = field(default_factory=dict)
    remarks: list[str] = field(default_factory=list)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())


def make_plan(checkpoint: Checkpoint, options: MergeOptions) -> Plan:
    files = find_config_files(checkpoint)
    config = read_config(files[CONFIG]) if CONFIG in files else {}
    keys = [*checkpoint.weights, *checkpoint.dropped_ties]
    as_adapter = is_saved_adapter(checkpoint) or (ADAPTER_CONFIG in files and (is_adapter(keys) or adapter_names(keys)))
    is_diffusers = "_class_name" in config and "model_type" not in config
    stem = ADAPTER_STEM if as_adapter else "diffusion_pytorch_model" if is_diffusers else "model"
    kept = _quantized_keys(checkpoint, config, options)
    plan = Plan(stem, options.dtype or (None if kept or config.get("quantization_config") else USUAL_DTYPE), files)
    if plan.dtype != USUAL_DTYPE and plan.dtype and (biases := set(filter(_ROUTING_BIAS.search, keys))):
        kept |= biases
        plan.remarks.append(f"{listed(fold(biases))} is not cast, since rounding would change the choice of experts")
    names = without_given_prefix(keys, options.strip_prefix)
    if as_adapter:
        names = _adapter_keys(names, plan)
    elif (is_diffusers or "model_type" in config) and options.strip_prefix is None and not options.keep_prefix:
        is_exported = checkpoint.source is not None and is_loaders_name(checkpoint.source.name)
        names, remarks = without_own_prefix(keys, config, files[CONFIG], is_exported)
        plan.remarks += remarks
    # transformers ties only what the config says, and would start a dropped name from random values.
    store_all = options.untie or config.get("tie_word_embeddings") is False or stem != "model"
    ties = checkpoint.ties() | checkpoint.dropped_ties
    new_config = untied(config) if options.untie and config and not as_adapter else config
    is_newly_untied = new_config != config
    if is_newly_untied and "model_type" in config and not ties:
        ties = _unrecorded_ties(names, files[CONFIG])
        names |= {name: name for name in ties}
    for name, output_name in names.items():
        source = ties.get(name, name)
        if name != source and not store_all and name not in checkpoint.buffers:
            plan.dropped_ties[output_name] = names[source]
            continue
        tensor = checkpoint.weights[source]
        dtype = (
            DTYPES[plan.dtype] if plan.dtype and tensor.dtype.name in CASTABLE and name not in kept else tensor.dtype
        )
        plan.tensors[output_name] = replace(tensor, dtype=dtype, blocks=(), origins=None)
        plan.targets.setdefault(source, []).append(output_name)
    if config and not as_adapter:
        new_config = with_dtype(new_config, plan.dtype) if plan.dtype else new_config
        plan.new_config = None if new_config == config else new_config
    plan.remarks += _remarks(plan, config, options)
    return plan


def _quantized_keys(checkpoint: Checkpoint, config: dict[str, Any], options: MergeOptions) -> set[str]:
    """The parts of quantized layers. Their kernels want each scale in the dtype that it has."""
    settings = config.get("quantization_config")
    method = method_of(settings) if isinstance(settings, dict) and settings else None
    if method == "torchao":
        raise InputError("torchao keeps its layers' layout in each file's header, which a merge would lose")
    if method not in (None, *METHODS) and options.dtype:
        raise InputError(f"--dtype would change the scales of {method}, whose layout is not known here; leave it out")
    layers = quantized_layers(checkpoint.weights)
    return {name for layer in layers if layer.has_scales for name in layer.keys.values()}


def _unrecorded_ties(names: dict[str, str], config: Path) -> dict[str, str]:
    """Return each name that the model ties and the source lacks, with the source's key for its values."""
    try:
        model = model_names(config, names.values())
    except InputError as error:
        if any(_OUTPUT_EMBEDDING.search(name) for name in names):
            return {}
        raise InputError(f"--untie needs the model to name the weights that this source leaves out: {error}") from None
    saved = {model.loaded_as(output_name): name for name, output_name in names.items()}
    ties: dict[str, str] = {}
    for group in model.tied:
        if source := next((saved[name] for name in group if name in saved), None):
            ties |= {name: source for name in group if name not in saved}
    return ties


def _adapter_keys(names: dict[str, str], plan: Plan) -> dict[str, str]:
    """Name the keys as peft's save_pretrained does. The state of a live model has the frozen base in it too."""
    bare = without_wrappers(names.values())
    names = {name: bare[short] for name, short in names.items()}
    if len(adapters := adapter_names(names.values())) > 1:
        raise InputError(f"the checkpoint has the adapters {listed(sorted(adapters))}; save them with peft")
    if adapters:
        path = plan.config_files.get(ADAPTER_CONFIG)
        saved = saved_keys(names.values(), read_config(path) if path else {})
        if frozen := len(names) - len(saved):
            plan.remarks.append(f"only the adapter is written, without the base model's {counted(frozen, 'tensor')}")
        names = {name: saved[short] for name, short in names.items() if short in saved}
    if not any(".lora_" in short for short in names.values()):
        return names
    return {name: PEFT_PREFIX + short.split(PEFT_PREFIX, 1)[-1] for name, short in names.items()}


def _remarks(plan: Plan, config: dict[str, Any], options: MergeOptions) -> list[str]:
    remarks = []
    if plan.dropped_ties:
        pairs = [f"{alias} as {name}" for alias, name in plan.dropped_ties.items()]
        remarks.append(f"tied weights are stored once, {listed(pairs)}")
    elif not options.untie and config.get("tie_word_embeddings") is False and len(plan.targets) < len(plan.tensors):
        remarks.append(f"tied weights are stored under each name, since {CONFIG} does not tie them")
    if plan.stem == ADAPTER_STEM or adapter_names(plan.tensors):
        if ADAPTER_CONFIG not in plan.config_files:
            remarks.append(f"there was no {ADAPTER_CONFIG} beside the source, and peft needs one")
    elif not config:
        remarks.append(f"there was no {CONFIG} beside the source, and transformers needs one")
    if any("_orig_mod." in name for name in plan.tensors):
        remarks.append("the keys have torch.compile's `_orig_mod.`, which --strip-prefix=_orig_mod removes")
    return remarks
