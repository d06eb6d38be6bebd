"""Builds a model on the meta device, from a config or a factory. torch is imported only once that is called for."""

import importlib
import inspect
import os
import runpy
import sys
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any, cast

from pytest_accelsmoke.checkpoints.config_files import CONFIG, read_config
from pytest_accelsmoke.checkpoints.tensors import Shape
from pytest_accelsmoke.errors import InputError

INSTALL_HINT = 'install the `hf` extra (pip install ".[hf]") beside torch'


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


def library(name: str, hint: str = INSTALL_HINT) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise InputError(f"building the model needs {name} ({error}); {hint}") from None


@contextmanager
def _building(what: str) -> Iterator[None]:
    """The user's code and config may raise anything."""
    try:
        yield
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(f"cannot build {what}: {type(error).__name__}: {str(error)[:300]}") from None


def config_of_base(name: Any) -> Path | None:
    """Find the config of an adapter's base model: in a folder of that name, or in the local cache of the Hub."""
    if not isinstance(name, str) or not name:
        return None
    try:
        if (path := Path(name) / CONFIG).is_file():
            return path
        cached = library("huggingface_hub").try_to_load_from_cache(name, CONFIG)
    except (OSError, ValueError):  # It is a path of another machine.
        return None
    return Path(cached) if isinstance(cached, str) else None


def build_from_config(path: Path, keys: Collection[str], preferred: str | None = None) -> Any:
    """Build the class that a config names, unquantized. `preferred` names a class or an Auto class to try first."""
    settings = read_config(path)
    # A config can name an attention kernel that would be fetched or compiled.
    settings = {key: value for key, value in settings.items() if "_implementation" not in key}
    settings.pop("quantization_config", None)
    if "_class_name" in settings and "model_type" not in settings:
        return _build_diffusers_model(path, settings)
    torch, transformers = library("torch"), library("transformers")
    model_type = settings.get("model_type")
    if not isinstance(model_type, str) or model_type not in transformers.CONFIG_MAPPING:
        raise InputError(
            f"transformers {transformers.__version__} does not know the model_type {model_type!r} of {path}, "
            "and remote code is never run; use --model module:factory"
        )
    with _building(f"the model of {path}"), torch.device("meta"):
        config_class = transformers.CONFIG_MAPPING[model_type]
        # transformers 5 writes an infinite setting as {"__float__": "Infinity"}.
        config = config_class.from_dict(getattr(config_class, "_decode_special_floats", dict)(settings))
        # The Trainer may save the name of its FSDP subclass.
        named = [getattr(transformers, name.removeprefix("FSDP"), None) for name in settings.get("architectures") or ()]
        classes = [each for each in named if isinstance(each, type) and issubclass(each, transformers.PreTrainedModel)]
        preferred_class: Any = getattr(transformers, preferred or "", None)
        if getattr(preferred_class, "config_class", None) is type(config):
            return preferred_class(config)
        automatic = preferred if type(config) in getattr(preferred_class, "_model_mapping", ()) else None
        # peft's task for a model that takes images too is that of a plain language model.
        if classes and (not automatic or (automatic == "AutoModelForCausalLM" and config.sub_configs)):
            return classes[0](config)
        # With no class named, the keys tell whether there is a head.
        has_head = any("lm_head." in key or key.startswith(("model.", "transformer.")) for key in keys)
        causal = has_head and type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not config.is_encoder_decoder
        automatic = automatic or ("AutoModelForCausalLM" if causal else "AutoModel")
        return getattr(transformers, automatic).from_config(config, trust_remote_code=False)


def _build_diffusers_model(path: Path, settings: dict[str, Any]) -> Any:
    diffusers = library("diffusers", "install it beside torch")
    with _building(f"the model of {path}"), library("accelerate").init_empty_weights():
        model_class = getattr(diffusers, settings["_class_name"], None)
        if not (isinstance(model_class, type) and issubclass(model_class, diffusers.ModelMixin)):
            raise InputError(f"diffusers has no model {settings['_class_name']!r}, as {path} asks; use --model")
        return cast(Any, model_class).from_config(settings)


def build_from_factory(reference: str, config: Path | None) -> Any:
    module_name, _, factory_name = reference.rpartition(":")
    if not module_name or not factory_name:
        raise InputError(f"--model wants module:factory, not {reference!r}")
    torch = library("torch")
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
    torch = library("torch")
    tensors = {name: value for name, value in model.state_dict(keep_vars=True).items() if torch.is_tensor(value)}
    # A lazy module takes its shape from the checkpoint.
    return {name: () if torch.nn.parameter.is_lazy(value) else tuple(value.shape) for name, value in tensors.items()}
