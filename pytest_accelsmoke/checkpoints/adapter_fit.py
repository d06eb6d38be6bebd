"""Compares a LoRA adapter with the tensors that peft would add to a base model."""

import re
from typing import Any

from pytest_accelsmoke.checkpoints.adapters import ADAPTER_CONFIG, PEFT_PREFIX, LoraConfig
from pytest_accelsmoke.checkpoints.causes import KeyGap
from pytest_accelsmoke.checkpoints.findings import Damage, finding
from pytest_accelsmoke.checkpoints.keys import fold, listed
from pytest_accelsmoke.checkpoints.model_building import library, shapes_of
from pytest_accelsmoke.checkpoints.model_loading import is_pretrained
from pytest_accelsmoke.checkpoints.renames import renamer_of
from pytest_accelsmoke.checkpoints.tensors import Shape, Tensor
from pytest_accelsmoke.results import Finding

# The class that an adapter of each task was trained on, by peft's `task_type`.
_TASK_CLASSES = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoModel",
}
# Settings that add tensors, or layers, which are not modelled here.
_NOT_MODELLED = ("target_parameters", "layer_replication", "trainable_token_indices", "use_qalora", "use_bdlora")
_CLASSIFIER = re.compile(r"(^|\.)(classifier|score)\.(out_proj\.)?(weight|bias)$")


def trained_class(settings: dict[str, Any]) -> str | None:
    """Return the name of the class that an adapter was trained on. peft records it where there is no task."""
    recorded = settings.get("auto_mapping")
    name = str(recorded.get("base_model_class")) if isinstance(recorded, dict) else None
    return _TASK_CLASSES.get(str(settings.get("task_type")), name)


def adapter_gap(model: Any, weights: dict[str, Tensor], config: LoraConfig) -> KeyGap:
    """Find the keys that peft would miss, leave unused or refuse. They are named without peft's prefix."""
    modules = dict(model.named_modules(remove_duplicate=False))
    saved = _in_the_models_names(model, weights, modules)
    setting = next((name for name in _NOT_MODELLED if config.settings.get(name)), None)
    if setting or any(".experts." in name and name.partition(".lora_")[0] not in modules for name in saved):
        what = f"uses {setting}" if setting else "adapts experts that transformers fuses"
        raise Damage("unsupported-layout", config.path, f"{what}, which fit does not model", fix="Load it with peft.")
    own = shapes_of(model)
    required = {name: shape for name, shape in own.items() if config.saves_whole(name.rpartition(".")[0])}
    # peft may save an embedding or the biases too, and loads any tensor that the model has.
    optional = dict(own)
    for name, module in modules.items():
        if config.targets(name) and (added := _added_tensors(module, config.rank(name), config.settings)):
            required |= {f"{name}.{key}": shape for key, shape in added.items()}
            optional |= {f"{name}.base_layer.{key}": optional.pop(f"{name}.{key}") for key in module.state_dict()}
    wanted = optional | required
    matched = saved.keys() & wanted.keys()
    return KeyGap(
        missing=required.keys() - matched,
        unexpected=saved.keys() - matched,
        mismatched={
            name: (saved[name], wanted[name])
            for name in sorted(matched)
            # The number of labels is given when the base model is loaded, and is not in its config.
            if saved[name] != wanted[name] and not (_CLASSIFIER.search(name) and saved[name][1:] == wanted[name][1:])
        },
        matched=matched,
    )


def adapter_causes(gap: KeyGap) -> list[Finding]:
    findings: list[Finding] = []
    fix = f"Give the base model that it was trained on, and the {ADAPTER_CONFIG} that came with it."
    if gap.mismatched:
        name, (saved, wanted) = next(iter(gap.mismatched.items()))
        detail = f"{name} is {list(saved)} in the adapter, and this base model needs {list(wanted)}"
        more = f"; in all {listed(fold(gap.mismatched))}" if len(gap.mismatched) > 1 else ""
        findings.append(finding("shape-mismatch", detail + more, tensor=name, fix=fix))
    if gap.missing:
        detail = f"the adapter lacks {listed(fold(gap.missing))}, which {ADAPTER_CONFIG} calls for in this base model"
        findings.append(finding("missing-keys", detail, fix=fix))
    if gap.unexpected:
        detail = (
            f"peft would drop {listed(fold(gap.unexpected))}: the base model has no such module, or it is no target"
        )
        findings.append(finding("unexpected-keys", detail, fix=fix))
    return findings


def _in_the_models_names(model: Any, weights: dict[str, Tensor], modules: dict[str, Any]) -> dict[str, Shape]:
    """peft applies transformers' renames to an adapter that was trained before a model's modules moved."""
    rename = renamer_of(model) if is_pretrained(model) else None
    shapes = {}
    for key, tensor in weights.items():
        name = key.removeprefix(PEFT_PREFIX) if key.startswith(PEFT_PREFIX) else f"{key} (without `{PEFT_PREFIX}`)"
        module, mark, rest = name.partition(".lora_")
        if rename and mark and module not in modules:
            new, converter, _ = rename(f"{module}.{mark[1:]}{rest}")
            name = name if converter else new
        shapes[name] = tensor.shape
    return shapes


def _added_tensors(module: Any, rank: Any, settings: dict[str, Any]) -> dict[str, Shape]:
    nn = library("torch").nn
    if isinstance(module, nn.Embedding):
        rows, outputs = module.weight.shape
        added = {"lora_embedding_A": (rank, rows), "lora_embedding_B": (outputs, rank)}
        return added | ({"lora_magnitude_vector": (outputs,)} if settings.get("use_dora") else {})
    if type(module).__name__ == "Conv1D":  # GPT-2's linear layer, whose weight is transposed.
        outputs, *inputs = reversed(module.weight.shape)
    elif isinstance(module, (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)):
        outputs, *inputs = module.weight.shape
    else:
        return {}
    groups, ones = getattr(module, "groups", 1), [1] * (len(inputs) - 1)
    down, up = (rank, inputs[0] * groups, *inputs[1:]), (outputs, rank // groups if groups > 1 else rank, *ones)
    tensors: dict[str, Shape] = {"lora_A.weight": down, "lora_B.weight": up}
    if settings.get("use_dora"):
        tensors["lora_magnitude_vector"] = (1, outputs, *ones) if ones else (outputs,)
    return tensors | ({"lora_B.bias": (outputs,)} if settings.get("lora_bias") else {})
