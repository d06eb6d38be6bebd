"""The config, generation and tokenizer files that travel with the weights."""

import json
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from pytest_accelsmoke.checkpoints.adapters import ADAPTER_CONFIG, LoraConfig, check_adapter, is_lora
from pytest_accelsmoke.checkpoints.findings import any_failure, finding
from pytest_accelsmoke.checkpoints.formats.file_names import weights_name
from pytest_accelsmoke.checkpoints.formats.opening import read_json, refuse_failed_download
from pytest_accelsmoke.checkpoints.locate import folders_beside
from pytest_accelsmoke.checkpoints.tensors import Checkpoint
from pytest_accelsmoke.errors import InputError
from pytest_accelsmoke.text import size_text

CONFIG = "config.json"
MAX_CONFIG_BYTES = 16 << 20

_TOKENIZER_CONFIG = "tokenizer_config.json"
_VOCABULARIES = (
    *("tokenizer.json", "tokenizer.*.json", "tokenizer.model*", "vocab.*", "vocab-src.json", "vocab-tgt.json"),
    *("*.model", "*.spm", "*.tiktoken", "*.tokenizer", "tekken.json", "byte_maps.json"),
)
_PATTERNS = (
    CONFIG,
    "generation_config.json",
    "*processor_config.json",
    "scheduler_config.json",
    ADAPTER_CONFIG,
    "quantize_config.json",
    "tokenizer*",
    *_VOCABULARIES,
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.*",
    "merges.txt",
    "entity_vocab.json",
    "target_vocab.json",
    "bpe.codes",
    "dict.txt",
    "emoji.json",
    "word_pronunciation.json",
    "word_shape.json",
    "normalizer.json",
    # A model with code of its own names these in its config.
    "configuration_*.py",
    "modeling_*.py",
    "tokenization_*.py",
    "processing_*.py",
    "image_processing_*.py",
    "video_processing_*.py",
    "feature_extraction_*.py",
)
_DTYPE_KEYS = ("dtype", "torch_dtype")


def is_config_file(name: str) -> bool:
    return any(fnmatch(name, pattern) for pattern in _PATTERNS)


def config_files_in(folder: Path) -> list[Path]:
    return [path for path in sorted(folder.iterdir()) if is_config_file(path.name) and not path.is_dir()]


def find_config_files(checkpoint: Checkpoint) -> dict[str, Path]:
    folders = reversed(folders_beside(checkpoint))
    return {path.name: path for folder in folders for path in config_files_in(folder) if path.is_file()}


def check_config_files(folder: Path, checkpoint: Checkpoint) -> None:
    """Read each config and tokenizer file of a folder as its loader does, and note the faults in `checkpoint`."""
    # save_pretrained writes both of these.
    lacks_config = (folder / "generation_config.json").exists() and not (folder / CONFIG).exists()
    if lacks_config and any(folder.glob("model*.safetensors")):
        checkpoint.findings.append(finding("missing-file", CONFIG, folder / CONFIG, fix="Copy it again."))
    for path in config_files_in(folder):
        with checkpoint.noting_damage():
            if path.suffix == ".json":
                settings = read_json(path, checkpoint)
                if path.name == _TOKENIZER_CONFIG:
                    _check_vocabulary(folder, settings, checkpoint)
            elif not path.exists() or not path.stat().st_size:
                code, state = ("empty-file", "has 0 bytes") if path.exists() else ("missing-file", "is a broken link")
                checkpoint.findings.append(finding(code, f"{path.name} {state}", path))
            elif path.is_file():
                refuse_failed_download(path)


def _check_vocabulary(folder: Path, settings: dict[str, Any], checkpoint: Checkpoint) -> None:
    """Require a vocabulary for a tokenizer of the `tokenizers` library. Others may work on bytes, and need none."""
    is_generic = settings.get("tokenizer_class") in ("PreTrainedTokenizerFast", "TokenizersBackend")
    has_vocabulary = any(any(folder.glob(pattern)) for pattern in _VOCABULARIES)
    if (is_generic or settings.get("backend") == "tokenizers") and not has_vocabulary:
        detail = f"tokenizer.json, which {_TOKENIZER_CONFIG} calls for"
        checkpoint.findings.append(finding("missing-file", detail, folder / "tokenizer.json", fix="Copy it again."))


def is_saved_adapter(checkpoint: Checkpoint) -> bool:
    name = weights_name(checkpoint.source.name) if checkpoint.source else None
    return name is not None and name.plain.startswith("adapter_model.")


def check_saved_adapter(checkpoint: Checkpoint) -> None:
    """Hold an `adapter_model` file against the config that peft needs beside it."""
    if checkpoint.source is None or not is_saved_adapter(checkpoint) or any_failure(checkpoint.findings):
        return
    path = checkpoint.source.with_name(ADAPTER_CONFIG)
    with checkpoint.noting_damage():
        settings = read_json(path, checkpoint)
        if "peft_type" not in settings:
            checkpoint.findings.append(finding("broken-adapter", f"{path.name} has no peft_type", path))
        elif is_lora(settings):
            checkpoint.findings += check_adapter(checkpoint.weights, LoraConfig(path, settings), checkpoint.source)
        else:
            checkpoint.could_not_check(f"the adapter against its config: it is {settings['peft_type']}, not LoRA")


def read_config(path: Path) -> dict[str, Any]:
    """Read a config for our own use, in any of JSON's encodings."""
    try:
        if path.stat().st_size > MAX_CONFIG_BYTES:
            raise InputError(f"{path} is larger than the limit of {size_text(MAX_CONFIG_BYTES)}")
        config = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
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


def with_dtype(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    """Return a config, and those nested in it, with the dtype that from_pretrained gives the weights by default."""
    parts = {
        key: with_dtype(part, dtype)
        for key, part in config.items()
        if isinstance(part, dict) and key != "quantization_config" and part.keys() & set(_DTYPE_KEYS)
    }
    keys = [key for key in _DTYPE_KEYS if key in config] or (["dtype"] if "model_type" in config else [])
    return config | parts | dict.fromkeys(keys, dtype)
