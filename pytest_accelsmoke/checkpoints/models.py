"""Building the model on the meta device, and asking it which keys it would miss. Only here is torch imported."""

import importlib
import inspect
import os
import runpy
import sys
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

from pytest_accelsmoke.checkpoints.causes import KeyGap
from pytest_accelsmoke.checkpoints.config_files import read_config
from pytest_accelsmoke.checkpoints.tensors import Shape, Tensor
from pytest_accelsmoke.errors import InputError

_INSTALL_HINT = 'install the `hf` extra (pip install ".[hf]") beside torch'


class LoadRefused(Exception):
    """transformers could not convert the checkpoint's tensors to the model's."""


@contextmanager
def offline_and_quiet() -> Iterator[None]:
    """The libraries read these variables when they are imported. A factory's prints must stay out of the JSON."""
    settings = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1", "TRANSFORMERS_VERBOSITY": "critical"}
    before = {name: os.environ.get(name) for name in settings}
    os.environ.update(settings)
    try:
        with redirect_stdout(sys.stderr), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


def _library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise InputError(f"fit needs {name} ({error}); {_INSTALL_HINT}") from None


@contextmanager
def _building(what: str) -> Iterator[None]:
    """The user's code and config may raise anything."""
    try:
        yield
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(f"cannot build {what}: {type(error).__name__}: {str(error)[:300]}") from None


def build_from_config(path: Path, keys: Collection[str]) -> Any:
    settings = read_config(path)
    torch, transformers = _library("torch"), _library("transformers")
    if settings.get("quantization_config"):
        raise InputError(f"{path} is of a quantized model, whose keys depend on its library; use --model")
    model_type = settings.get("model_type")
    if not isinstance(model_type, str) or model_type not in transformers.CONFIG_MAPPING:
        raise InputError(
            f"transformers {transformers.__version__} does not know the model_type {model_type!r} of {path}, "
            "and remote code is never run; use --model module:factory"
        )
    with _building(f"the model of {path}"), torch.device("meta"):
        # A config can name an attention kernel that would be fetched or compiled.
        settings = {key: value for key, value in settings.items() if "_implementation" not in key}
        config = transformers.CONFIG_MAPPING[model_type].from_dict(settings)
        for name in settings.get("architectures") or ():
            # The Trainer may save the name of its FSDP subclass.
            model_class = getattr(transformers, name.removeprefix("FSDP"), None)
            if isinstance(model_class, type) and issubclass(model_class, transformers.PreTrainedModel):
                return model_class(config)
        # With no class named, the keys tell whether there is a head.
        has_head = any("lm_head." in key or key.startswith(("model.", "transformer.")) for key in keys)
        causal = has_head and type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not config.is_encoder_decoder
        automatic = transformers.AutoModelForCausalLM if causal else transformers.AutoModel
        return automatic.from_config(config, trust_remote_code=False)


def build_from_factory(reference: str, config: Path | None) -> Any:
    module_name, _, factory_name = reference.rpartition(":")
    if not module_name or not factory_name:
        raise InputError(f"--model wants module:factory, not {reference!r}")
    torch = _library("torch")
    sys.path.insert(0, str(Path(module_name).resolve().parent if module_name.endswith(".py") else Path.cwd()))
    with _building(reference):
        names = (
            runpy.run_path(module_name) if module_name.endswith(".py") else vars(importlib.import_module(module_name))
        )
        if factory_name not in names:
            raise InputError(f"{module_name} has no {factory_name}")
        factory = names[factory_name]
        parameters = list(inspect.signature(factory).parameters.values())
        takes_config = parameters and (config or parameters[0].default is inspect.Parameter.empty)
        with torch.device("meta"):
            model = factory(config and str(config)) if takes_config else factory()
    if not isinstance(model, torch.nn.Module):
        raise InputError(f"{reference} returned {type(model).__name__}, not a torch.nn.Module")
    return model


def shapes_of(model: Any) -> dict[str, Shape]:
    torch = _library("torch")
    tensors = {name: value for name, value in model.state_dict(keep_vars=True).items() if torch.is_tensor(value)}
    # A lazy module takes its shape from the checkpoint.
    return {name: () if torch.nn.parameter.is_lazy(value) else tuple(value.shape) for name, value in tensors.items()}


def find_gap(model: Any, weights: dict[str, Tensor]) -> KeyGap:
    """Where the names differ and the model is from transformers, its own loader says what it would rename."""
    gap = _plain_gap(model, weights)
    transformers = sys.modules.get("transformers")
    if gap and transformers and isinstance(model, transformers.PreTrainedModel) and _follows_its_config(model):
        return _transformers_gap(model, weights)
    return gap


def _plain_gap(model: Any, weights: dict[str, Tensor]) -> KeyGap:
    is_lazy = _library("torch").nn.parameter.is_lazy
    state, shapes = model.state_dict(keep_vars=True), shapes_of(model)
    matched = shapes.keys() & weights.keys()
    loaded = {id(state[name]) for name in matched}
    computed = {name for name, _ in model.named_buffers(remove_duplicate=False)} - shapes.keys()
    # BatchNorm supplies this counter itself for a file from before it had one.
    missing = {name for name in shapes if id(state[name]) not in loaded and not name.endswith("num_batches_tracked")}
    return KeyGap(
        missing=missing,
        unexpected={name for name in weights.keys() - state.keys() - computed if "._extra_state." not in f".{name}"},
        mismatched={
            name: (weights[name].shape, shape)
            for name, shape in shapes.items()
            if name in matched and weights[name].shape != shape and not is_lazy(state[name])
        },
        matched=matched,
    )


def _follows_its_config(model: Any) -> bool:
    """from_pretrained builds the model anew, which would undo what a factory changed in it."""
    try:
        with _library("torch").device("meta"):
            return shapes_of(type(model)(model.config)) == shapes_of(model)
    except TypeError:
        return False


def _transformers_gap(model: Any, weights: dict[str, Tensor]) -> KeyGap:
    torch, transformers = _library("torch"), _library("transformers")
    state = {
        name: torch.empty(tensor.shape, dtype=getattr(torch, tensor.dtype.name), device="meta")
        for name, tensor in weights.items()
    }
    # Left on, transformers 5 would look for kernels on the Hub.
    no_kernels = {"use_kernels": False} if hasattr(transformers.PreTrainedModel, "use_kernels") else {}
    try:
        _, info = type(model).from_pretrained(
            None,
            config=model.config,
            state_dict=state,
            device_map="meta",
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            **no_kernels,
        )
    except Exception as error:
        if isinstance(error, ImportError) or "`accelerate`" in str(error):
            raise InputError(f"fit needs more than is installed ({error}); {_INSTALL_HINT}") from None
        raise LoadRefused(f"{type(error).__name__}: {error}") from None
    shapes = shapes_of(model)
    mismatched = {}
    for entry in info["mismatched_keys"]:
        if isinstance(entry, str):  # Some releases give the name alone.
            entry = (entry, weights[entry].shape if entry in weights else (), shapes.get(entry, ()))
        mismatched[entry[0]] = (tuple(entry[1]), tuple(entry[2]))
    missing = set(info["missing_keys"])
    return KeyGap(missing, set(info["unexpected_keys"]), mismatched, matched=shapes.keys() - missing, strict=False)
