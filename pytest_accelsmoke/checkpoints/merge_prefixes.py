"""Takes the prefixes of wrappers and training modules off the keys, since from_pretrained finds no key under one."""

import re
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import Any

from pytest_accelsmoke.checkpoints.adapters import adapter_names
from pytest_accelsmoke.checkpoints.causes import WRAPPERS
from pytest_accelsmoke.checkpoints.keys import HEAD, shared_prefixes, without_prefix, without_wrappers
from pytest_accelsmoke.checkpoints.model_names import ModelNames, model_names
from pytest_accelsmoke.errors import InputError

# The attributes under which transformers' models with a head keep the base model, beside their own model_type.
_BASE_MODELS = ("model", "transformer", "gpt_neox", "bert", "roberta", "lm_head")
_PREFIXES_TRIED = 10
_DEEPEST_PREFIX = 3


def without_given_prefix(names: list[str], prefix: str | None) -> dict[str, str]:
    if prefix is None:
        return {name: name for name in names}
    renamed = {name: without_prefix(name, prefix.rstrip(".") + ".") for name in names}
    if list(renamed.values()) == names:
        raise InputError(f"--strip-prefix: no key starts with {prefix}")
    if len(set(renamed.values())) < len(names):
        raise InputError(f"--strip-prefix: without {prefix}, two keys would have the same name")
    return renamed


def without_own_prefix(
    keys: list[str], config: dict[str, Any], config_path: Path, is_exported: bool
) -> tuple[dict[str, str], list[str]]:
    """Return each key's new name, and remarks. `is_exported` says that the file has a name that loaders look for."""
    names, remarks = without_wrappers(keys), []
    if "model_type" in config and not adapter_names(keys):
        model_type = str(config["model_type"])
        prefix = _attribute_prefix(names.values(), (*_BASE_MODELS, model_type.replace("-", "_")))
        prefix = prefix or _holder_of_bare_model(names.values(), config)
        names = {name: short.removeprefix(prefix) for name, short in names.items()}
        if doubtful := _doubtful_prefix(names.values(), model_type, is_exported):
            try:
                prefix = _prefix_for(model_names(config_path, names.values()), names.values())
                names = {name: short.removeprefix(prefix) for name, short in names.items()}
            except InputError:
                advice = "if that is a wrapper's, from_pretrained needs --strip-prefix; `fit` tells"
                remarks.append(f"keys start with `{doubtful}`; {advice}")
    if changed := next((name for name in keys if names[name] != name), None):
        example = f"{changed} is written as {names[changed]}"
        remarks.append(f"a wrapper's prefix is taken off the keys, so {example}; --keep-prefix leaves it")
    return names, remarks


def _doubtful_prefix(names: Collection[str], model_type: str, is_exported: bool) -> str | None:
    """Return a prefix of which only the model can tell whether it is a wrapper's."""
    if any(HEAD.match(name) for name in names):
        return None
    shared = shared_prefixes(names)[:1]
    own = (*_BASE_MODELS, model_type.partition("_")[0], "text_model", "vision_model")
    if shared and not shared[0].startswith(own):
        return shared[0]
    for prefix in (f"{wrapper}." for wrapper in WRAPPERS):
        inside = [name.removeprefix(prefix) for name in names if name.startswith(prefix)]
        # save_pretrained leaves out a tied head, and all the other keys then start with `model.`.
        if inside and (not is_exported or prefix != "model." or any(map(HEAD.match, inside))):
            return prefix
    return None


def _prefix_for(model: ModelNames, names: Collection[str]) -> str:
    """Return the prefix, or none, without which the most weights are found. Other keys, as of an average, stay."""
    starts = (name.split(".", depth)[:-1] for name in names for depth in range(1, _DEEPEST_PREFIX + 1))
    counts = Counter("".join(f"{part}." for part in parts) for parts in starts if not any(map(str.isdecimal, parts)))
    likely = [prefix for prefix, _ in counts.most_common(_PREFIXES_TRIED)]

    def filled(prefix: str) -> int:
        shortened = {name.removeprefix(prefix) for name in names}
        return model.count_filled(shortened) if len(shortened) == len(names) else 0

    return max(["", *sorted(likely, key=lambda each: (each.partition(".")[0] not in WRAPPERS, len(each)))], key=filled)


def _attribute_prefix(names: Collection[str], base_models: tuple[str, ...]) -> str:
    """The shortest prefix of all names that a base model or a language model's head follows."""
    for prefix in shared_prefixes(names):
        if re.search(r"(^|\.)\d+\.", prefix):
            break
        if any(name.removeprefix(prefix).partition(".")[0] in base_models for name in names):
            # DistilBERT's base model has a `transformer` of its own.
            return "" if prefix == f"{base_models[-1]}." else prefix
    return ""


def _holder_of_bare_model(names: Collection[str], config: dict[str, Any]) -> str:
    """Return a prefix such as `model.` on all names of a class without a head, which has no such part of its own."""
    classes = config.get("architectures")
    if not isinstance(classes, list) or len(classes) != 1 or "auto_map" in config:
        return ""
    is_bare = str(classes[0]).endswith("Model") and not re.search(r"Head|LM|For[A-Z]", str(classes[0]))
    return next((prefix for prefix in shared_prefixes(names)[:1] if is_bare and prefix[:-1] in WRAPPERS), "")
