"""What a file's name says about it: weights as from_pretrained names them, a rank, a step, or training state."""

import re
from typing import NamedTuple

WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".tar")
# The names that from_pretrained looks for in transformers, diffusers and peft, in its order.
LOADER_NAMES = (
    "model.safetensors",
    "pytorch_model.bin",
    "diffusion_pytorch_model.safetensors",
    "diffusion_pytorch_model.bin",
    "adapter_model.safetensors",
    "adapter_model.bin",
)
TRAINING_ARGS = "training_args.bin"
LIGHTNING_META = "meta.pt"

# A variant such as `fp16` stands before or after a shard's numbers, and before or after `index`, by release.
# It may have a version in it, as `v1.5` has.
_VARIANT = r"[^.]+?(?:(?<=\d)\.\d[^.]*?){0,2}"
_WEIGHTS = re.compile(
    rf"(?P<stem>.+?)(?:\.(?P<before>{_VARIANT}))?"
    rf"(?:-(?P<number>\d{{1,6}})-of-(?P<total>\d{{1,6}})(?:\.(?P<after>{_VARIANT}))?)?\.(?P<suffix>safetensors|bin)"
    rf"(?P<index>(?:\.(?P<outer>{_VARIANT}))?\.index(?:\.(?P<inner>{_VARIANT}))?\.json)?"
)
_RANKED = re.compile(
    r"(?P<head>(?:.*world_size_(?P<ranks>\d{1,6})_|.*[_-])?rank[_-]?)(?P<rank>\d{1,6})"
    r"(?P<tail>(?:-of-(?P<of>\d{1,6}))?(?:[_-]\D*)?\.(?:pt|pth|bin))"
)
_STATE = re.compile(
    r"(rank\d+-of-\d+-)?(?P<kind>optimizer|optim|opt(?=\.pt|_state)|(lr_)?scheduler|(grad_)?scaler|rng|random_states?|extra_state"
    r"|sampler|dl_state_dict|dataloader|data(?=\.pt$)|meta(?=\.pt$)|custom_checkpoint)"
    r"([_.-].*)?"
)
# As in `500.pt`, `global_step500`, `iter_500`, `step_2k`, `ep2-ba500` and `checkpoint-500`.
_STEP = re.compile(
    r"(^(?=\d+(\.\D|$))|(?<![a-z])((global)?steps?|iter(ation)?s?)[-_=]?|(?<=\d-)ba"
    r"|^(checkpoint|ckpt)[-_](?=\d+k?(\.\D|[-_]rank|$)))(?P<number>\d{1,15})(?P<thousands>k(?![a-z]))?",
    re.IGNORECASE,
)
_EPOCH = re.compile(r"(?<![a-z])(epoch|checkpoint|ckpt)[-_=]?(?P<number>\d{1,15})", re.IGNORECASE)
_STATE_SUFFIXES = (".pt", ".pth", ".bin", ".pkl", ".safetensors", ".ckpt")
_SAME_KIND = {"optim": "optimizer", "opt": "optimizer", "lr_scheduler": "scheduler", "grad_scaler": "scaler"}


class WeightsName(NamedTuple):
    """`model.fp16-00001-of-00003.safetensors` is ("model.safetensors", "fp16", 3, False)."""

    plain: str
    variant: str | None
    # How many shards there are, if this is one of them.
    shards: int | None
    is_index: bool

    @property
    def is_loaders(self) -> bool:
        return self.plain in LOADER_NAMES

    @property
    def single_file(self) -> str:
        stem, _, suffix = self.plain.rpartition(".")
        return f"{stem}.{self.variant}.{suffix}" if self.variant else self.plain

    @property
    def index_file(self) -> str:
        return f"{self.plain}.index.{self.variant}.json" if self.variant else f"{self.plain}.index.json"


def weights_name(name: str) -> WeightsName | None:
    if not (match := _WEIGHTS.fullmatch(name)):
        return None
    variant = match["before"] or match["after"] or match["outer"] or match["inner"]
    shards = int(match["total"]) if match["total"] else None
    return WeightsName(f"{match['stem']}.{match['suffix']}", variant, shards, bool(match["index"]))


def is_loaders_name(name: str) -> bool:
    return bool((parsed := weights_name(name)) and parsed.is_loaders)


def is_shard_name(name: str) -> bool:
    return bool((parsed := weights_name(name)) and parsed.shards is not None)


def is_index_name(name: str) -> bool:
    return name.lower().endswith(".index.json") or bool((parsed := weights_name(name)) and parsed.is_index)


class RankFamily(NamedTuple):
    """The files whose names differ only in the rank, and how many of them the name promises."""

    head: str
    tail: str
    ranks: int | None

    def name_of(self, rank: int) -> str:
        return f"{self.head}{rank}{self.tail}"


def rank_name(name: str) -> tuple[RankFamily, int] | None:
    """Take apart a name such as `model_world_size_8_rank_3.pt`."""
    if not (match := _RANKED.fullmatch(name)) or name.endswith(("model_states.pt", "optim_states.pt")):
        return None
    ranks = match["ranks"] or match["of"]
    return RankFamily(match["head"], match["tail"], int(ranks) if ranks else None), int(match["rank"])


def named_step(name: str, epochs: bool = True) -> int | None:
    """Return the step in a name such as `checkpoint-500` or `epoch=2-step=500.ckpt`; failing that, the epoch."""
    if match := _STEP.search(name):
        return int(match["number"]) * (1000 if match["thousands"] else 1)
    return named_epoch(name) if epochs else None


def named_epoch(name: str) -> int | None:
    match = _EPOCH.search(name)
    return int(match["number"]) if match else None


def last_number(name: str) -> int | None:
    """Return the last whole number in a name. A score such as `0.31`, a rank and a version do not count."""
    numbers = re.findall(r"(?<![\d.])(?<!-v)(?<!rank)(?<!rank_)(?<!fp)(?<!bf)\d{1,15}(?!\.?\d)", name)
    return int(numbers[-1]) if numbers else None


def state_kind(name: str) -> str | None:
    """Tell which training state a file or folder of this name holds, such as `optimizer`; None for any other."""
    if "." in name and not name.endswith(_STATE_SUFFIXES):
        return None
    match = _STATE.fullmatch(name)
    return _SAME_KIND.get(match["kind"], match["kind"]) if match else None
