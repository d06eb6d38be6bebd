"""The config, generation and tokenizer files that travel with the weights."""

import json
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from pytest_accelsmoke.checkpoints.locate import folders_beside
from pytest_accelsmoke.checkpoints.tensors import Checkpoint
from pytest_accelsmoke.errors import InputError
from pytest_accelsmoke.files import read_text

CONFIG = "config.json"
MAX_CONFIG_BYTES = 16 << 20

_PATTERNS = (
    CONFIG,
    "generation_config.json",
    "*processor_config.json",
    "adapter_config.json",
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.*",
    "vocab.*",
    "merges.txt",
    "*.model",
    "*.tiktoken",
    # A model with code of its own names these in its config.
    "configuration_*.py",
    "modeling_*.py",
    "tokenization_*.py",
)


def is_config_file(name: str) -> bool:
    return any(fnmatch(name, pattern) for pattern in _PATTERNS)


def find_config_files(checkpoint: Checkpoint) -> dict[str, Path]:
    return {
        path.name: path
        for folder in reversed(folders_beside(checkpoint))
        for path in sorted(folder.iterdir())
        if is_config_file(path.name) and path.is_file()
    }


def read_config(path: Path) -> dict[str, Any]:
    try:
        config = json.loads(read_text(path, MAX_CONFIG_BYTES))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not JSON: {error}") from None
    if not isinstance(config, dict):
        raise InputError(f"{path} is not a config: it holds no JSON object")
    return config


def untied(config: dict[str, Any]) -> dict[str, Any]:
    if str(config.get("model_type")).endswith(("t5", "switch_transformers")):
        raise InputError("--untie would change this model: T5 scales its output only when the embeddings are tied")
    parts = {
        key: untied(part) for key, part in config.items() if isinstance(part, dict) and "tie_word_embeddings" in part
    }
    return config | parts | {"tie_word_embeddings": False}
