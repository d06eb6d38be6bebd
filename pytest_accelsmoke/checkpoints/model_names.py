"""Asks transformers for the names of a model's weights. That takes torch and seconds, so `merge` asks only in doubt."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from pytest_accelsmoke.checkpoints.model_building import build_from_config, offline_and_quiet
from pytest_accelsmoke.checkpoints.renames import Renamer, renamer_of, tied_groups


@dataclass
class ModelNames:
    names: set[str]
    tied: Collection[list[str]]
    renamer: Renamer

    def loaded_as(self, key: str) -> str:
        """Return the name that from_pretrained gives a key. One that it fuses or splits keeps its own."""
        name, converter, _ = self.renamer(key)
        return key if converter else name

    def count_filled(self, keys: Collection[str]) -> int:
        """Count the model's weights that these keys would fill."""
        return len(self.names & {self.renamer(key)[0] for key in keys})


def model_names(config: Path, keys: Collection[str]) -> ModelNames:
    """Build the model of a config. An `InputError` says why that is not possible."""
    with offline_and_quiet():
        model = build_from_config(config, keys)
        return ModelNames(set(model.state_dict()), tied_groups(model), renamer_of(model))
