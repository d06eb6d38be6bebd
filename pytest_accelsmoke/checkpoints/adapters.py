"""LoRA adapters as peft saves them: their keys, and what `adapter_config.json` says about each module."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pytest_accelsmoke.checkpoints.findings import finding
from pytest_accelsmoke.checkpoints.formats.opening import reading
from pytest_accelsmoke.checkpoints.keys import fold, listed
from pytest_accelsmoke.checkpoints.tensors import Tensor
from pytest_accelsmoke.results import Finding

ADAPTER_CONFIG = "adapter_config.json"
PEFT_PREFIX = "base_model.model."

_LORA_KEY = re.compile(r"(?P<module>.+)\.lora_(?:embedding_(?P<table>[AB])|(?P<half>[AB])\.weight)")
# In a live model's state dict, the adapter's name follows each of these.
_WITH_NAME = re.compile(r"\.(lora_(?:embedding_)?[AB]|lora_magnitude_vector|modules_to_save)\.(?!weight$|bias$)([^.]+)")


@dataclass
class LoraConfig:
    path: Path
    settings: dict[str, Any]

    def rank(self, module: str) -> Any:
        return self._for_module("rank_pattern", module, self.settings.get("r", 8))

    def scale(self, module: str) -> float:
        """Return the factor by which B times A is added to the module's weight."""
        with reading(self.path):
            rank = self.rank(module)
            alpha = self._for_module("alpha_pattern", module, self.settings.get("lora_alpha", 8))
            return float(alpha / (math.sqrt(rank) if self.settings.get("use_rslora") else rank))

    def saves_whole(self, module: str) -> bool:
        """Tell whether a module was trained and saved whole, or lies in one that was."""
        with reading(self.path):
            return any(f".{name}." in f".{module}." for name in self.settings.get("modules_to_save") or ())

    def targets(self, module: str) -> bool:
        """Tell whether peft puts the adapter on the module of this name."""
        with reading(self.path):
            wanted = self.settings.get("target_modules")
            if self.saves_whole(module) or _names(self.settings.get("exclude_modules"), module):
                return False
            if not _names(wanted, module):
                return False
            layers = self.settings.get("layers_to_transform")
            if layers in (None, []) or isinstance(wanted, str) or module in (wanted or ()):
                return True
            stacks = self.settings.get("layers_pattern") or r"[^.]+\.[^.]*"
            stacks = stacks if isinstance(stacks, str) else "|".join(stacks)
            match = re.search(rf"(?:^|\.)(?:{stacks})\.(?P<layer>\d+)\.", module)
            return match is not None and int(match["layer"]) in (layers if isinstance(layers, list) else [layers])

    def _for_module(self, setting: str, module: str, default: Any) -> Any:
        with reading(self.path):
            patterns = (self.settings.get(setting) or {}).items()
            return next((value for name, value in patterns if re.fullmatch(rf"(.*\.)?({name})", module)), default)


def _names(setting: Any, module: str) -> bool:
    """A string is a pattern for the whole name, and a list holds its possible ends."""
    if isinstance(setting, str):
        return bool(re.fullmatch(setting, module))
    return any(f".{module}".endswith(f".{end}") for end in setting or ())


def is_lora(settings: dict[str, Any]) -> bool:
    return settings.get("peft_type") == "LORA"


def lora_pairs(weights: dict[str, Tensor]) -> dict[str, dict[str, str]]:
    """Return, for each adapted module of the base model, the keys of its halves "A" and "B"."""
    pairs: dict[str, dict[str, str]] = defaultdict(dict)
    for name in weights:
        if match := _LORA_KEY.fullmatch(name):
            pairs[match["module"].removeprefix(PEFT_PREFIX)][match["half"] or match["table"]] = name
    return dict(pairs)


def adapter_names(names: Collection[str]) -> set[str]:
    """Return the names of the adapters in a live model's keys. The keys of a saved adapter have none."""
    return {match[2] for name in names if (match := _WITH_NAME.search(name))}


def saved_keys(names: Collection[str], settings: dict[str, Any]) -> dict[str, str]:
    """Pick the adapter's keys from those of a live model, each with the name that save_pretrained would give it."""
    adapted = {name.partition(".lora_")[0] for name in names if ".lora_" in name}
    keys = {}
    for name in names:
        if match := _WITH_NAME.search(name):
            kept = "" if match[1] == "modules_to_save" else f".{match[1]}"
            rest = "" if match[1] == "lora_magnitude_vector" else name[match.end() :]
            keys[name] = name[: match.start()] + kept + rest
        elif name.endswith(".bias") and ".original_module." not in name:
            on_adapted = name.removesuffix(".base_layer.bias") in adapted
            if settings.get("bias") == "all" or (settings.get("bias") == "lora_only" and on_adapted):
                keys[name] = name
    return keys


def check_adapter(weights: dict[str, Tensor], config: LoraConfig, file: Path) -> Iterator[Finding]:
    """Find what would stop peft, or leave a module unadapted, whatever the base model is."""
    pairs = lora_pairs(weights)
    if named := adapter_names(weights):
        detail = f"the keys of {file.name} have the adapter's name `{min(named)}` in them, so peft loads none"
        fix = "`accelsmoke checkpoint merge` writes them as peft reads them."
        yield finding("broken-adapter", detail, file, fix=fix)
        return
    if not pairs and not any(".lora_" in name for name in weights):
        yield finding("broken-adapter", f"{file.name} has no LoRA matrices", file)
    if lone := [next(iter(halves.values())) for halves in pairs.values() if len(halves) == 1]:
        yield finding("broken-adapter", f"{file.name} lacks the other half of {listed(fold(lone))}", file, min(lone))
    # Adapters on fused experts stack the ranks of all experts.
    if config.settings.get("target_parameters"):
        return
    for module, halves in pairs.items():
        for half, name in halves.items():
            found, wanted = weights[name].shape["AB".index(half) :][:1], config.rank(module)
            if found != (wanted,) and ".experts" not in module:
                detail = f"{name} is {list(weights[name].shape)}, and {ADAPTER_CONFIG} gives it the rank {wanted}"
                yield finding("broken-adapter", detail, file, name, fix="Use the config that came with the adapter.")
                return
