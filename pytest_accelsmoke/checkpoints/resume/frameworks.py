"""The files that each framework needs in a step's folder, and what its loader expects in them."""

import re
from typing import Any

from pytest_accelsmoke.checkpoints.findings import finding
from pytest_accelsmoke.checkpoints.folders import is_distributed, tags_in
from pytest_accelsmoke.checkpoints.formats.file_names import LIGHTNING_META, TRAINING_ARGS, named_step
from pytest_accelsmoke.checkpoints.formats.opening import read_json, reading
from pytest_accelsmoke.checkpoints.formats.pickles import Stub
from pytest_accelsmoke.checkpoints.formats.sharded import weights_only_finding
from pytest_accelsmoke.checkpoints.keys import listed
from pytest_accelsmoke.checkpoints.resume.training_state import TrainingState, numbers_in, step_of_optimizer
from pytest_accelsmoke.checkpoints.tensors import Checkpoint

TRAINER_STATE = "trainer_state.json"
MAX_PROCESSES = 100_000
MAX_MODELS = 16

# The Trainer passes each key of its state to a dataclass, so another one stops the resume. Later releases may add some.
_STATE_FIELDS_AS_OF = (5, 27)
_STATE_FIELDS = {
    *("epoch", "global_step", "max_steps", "logging_steps", "eval_steps", "save_steps", "train_batch_size"),
    *("num_train_epochs", "num_input_tokens_seen", "total_flos", "log_history", "best_metric", "best_global_step"),
    *("best_model_checkpoint", "is_local_process_zero", "is_world_process_zero", "is_hyper_param_search"),
    *("trial_name", "trial_params", "stateful_callbacks"),
}
# For each of the Trainer's files, the entries that it takes from it.
_ENTRIES = {
    r"optimizer\.pt": ("state", "param_groups"),
    r"scheduler\.pt": (),
    r"scaler\.pt": (),
    r"rng_state(_\d+)?\.pth": ("python", "numpy", "cpu"),
}


def check_framework(state: TrainingState, checkpoint: Checkpoint) -> None:
    """Add to the state's record what its framework would miss or refuse."""
    if "random_states" in state.kinds or (state.has("optimizer.bin") and not _is_trainers(state)):
        _check_accelerate(state)
    elif _is_trainers(state):
        _check_trainer(state, checkpoint)
    elif state.folder.resolve().suffix == ".ckpt" and is_distributed(state.folder):
        state.require(LIGHTNING_META, "which Lightning writes last and resumes its loops from")
    elif state.has(TRAINER_STATE):
        with state.record.noting_damage():
            read_json(state.folder / TRAINER_STATE, state.record)


def _is_trainers(state: TrainingState) -> bool:
    """The Trainer's output folder has its arguments and state too, but it is no step."""
    named = re.fullmatch(r"checkpoint-\d+", state.folder.resolve().name)
    if state.has(TRAINING_ARGS):
        return bool(named or state.kinds)
    if "rng" in state.kinds and state.has("scheduler.pt") and state.has("optimizer.pt"):
        return bool(named or state.has(TRAINER_STATE))
    return bool(named and state.has(TRAINER_STATE))


def _check_accelerate(state: TrainingState) -> None:
    ranks = numbers_in(state, r"random_states_(\d{1,5})\.pkl")
    for rank in [rank for rank in range(max(ranks, default=0) + 1) if rank not in ranks][:3]:
        state.require(f"random_states_{rank}.pkl", "which accelerate writes last")
    # The first model and optimizer have no number, and further ones count from 1.
    for name in ("model{}.safetensors", "pytorch_model{}.bin", "optimizer{}.bin"):
        last = max((number for number in range(1, MAX_MODELS) if state.has(name.format(f"_{number}"))), default=0)
        for number in range(last):
            why = f"which accelerate loads before {name.format(f'_{last}')}"
            state.require(name.format(f"_{number}" if number else ""), why)


def _check_trainer(state: TrainingState, checkpoint: Checkpoint) -> None:
    arguments = _attributes(state.contents[TRAINING_ARGS].root) if TRAINING_ARGS in state.contents else {}
    state.require(TRAINER_STATE, "which the Trainer writes last and cannot resume without")
    if state.has(TRAINER_STATE):
        with state.record.noting_damage():
            _check_trainer_state(state)
    if arguments.get("save_only_model") or not (state.kinds or "save_only_model" in arguments):
        how = "was saved with save_only_model" if arguments.get("save_only_model") else "has no optimizer"
        state.record.findings.append(finding("weights-only", f"{state.folder.name} {how}", state.folder))
        return
    afresh = "without which the Trainer starts the optimizer and the schedule afresh, and does not say so"
    if arguments.get("deepspeed") or any(tag.startswith("global_step") for tag in tags_in(state.folder)):
        if not checkpoint.format.startswith("DeepSpeed") or checkpoint.path == state.folder:
            state.require("latest", "from which DeepSpeed takes the folder of its state")
        if checkpoint.lacks_scheduler:
            state.require("scheduler.pt", "which the Trainer loads when DeepSpeed has no scheduler")
        if any(found.code == "no-latest" for found in checkpoint.findings) and state.has("latest"):
            detail = "the folder that `latest` names, with DeepSpeed's state"
            state.record.findings.append(finding("missing-file", detail, state.folder / "latest"))
    else:
        if "optimizer" not in state.kinds:
            state.require("optimizer.pt", afresh)
        state.require("scheduler.pt", afresh)
    _require_random_states(state, arguments)
    _check_contents(state)
    with state.record.noting_damage():
        _check_one_step(state, checkpoint)


def _attributes(value: Any) -> dict[str, Any]:
    return value.state if isinstance(value, Stub) and isinstance(value.state, dict) else {}


def _check_trainer_state(state: TrainingState) -> None:
    path, record = state.folder / TRAINER_STATE, state.record
    content = read_json(path, record)
    if type(content.get("global_step")) is not int:
        record.findings.append(finding("unloadable-file", f"{TRAINER_STATE} has no whole number as global_step", path))
        return
    record.step = content["global_step"]
    if unknown := sorted(content.keys() - _STATE_FIELDS):
        config = read_json(state.folder / "config.json", Checkpoint(path)) if state.has("config.json") else {}
        release = tuple(map(int, re.findall(r"\d{1,4}", str(config.get("transformers_version")))[:2]))
        if release and release <= _STATE_FIELDS_AS_OF:
            detail = f"{TRAINER_STATE} has {listed(unknown)}, which TrainerState does not take"
            record.findings.append(finding("unloadable-file", detail, path, fix="Remove these keys."))
        else:
            record.could_not_check(f"whether the Trainer takes {listed(unknown)} in {TRAINER_STATE}")


def _require_random_states(state: TrainingState, arguments: dict[str, Any]) -> None:
    why = "without which the Trainer goes on with other random numbers"
    ranks = numbers_in(state, r"rng_state_(\d{1,5})\.pth")
    processes = _attributes(arguments.get("distributed_state")).get("num_processes")
    if not isinstance(processes, int) or not 0 < processes <= MAX_PROCESSES or (ranks and processes == 1):
        processes = max(ranks, default=0) + 1
    if processes == 1 and not ranks:
        state.require("rng_state.pth", why)
    elif not (arguments.get("save_on_each_node") and ranks):  # Then each node has only its own.
        for rank in [rank for rank in range(processes) if rank not in ranks][:3]:
            state.require(f"rng_state_{rank}.pth", why)


def _check_contents(state: TrainingState) -> None:
    for path in state.paths:
        entries = next((entries for name, entries in _ENTRIES.items() if re.fullmatch(name, path.name)), None)
        file = state.contents.get(path.name)
        if entries is None or (file is None and path in state.damaged):
            continue
        content = file.root if file else None
        # The Trainer allows numpy's arrays in the random state alone.
        refused = file.refused_by_weights_only if file else []
        if refused := [name for name in refused if not (name.startswith("numpy") and "numpy" in entries)]:
            state.record.findings.append(weights_only_finding(path, refused))
        elif not isinstance(content, dict) or not content.keys() >= set(entries):
            detail = f"{path.name} is not a dict that torch.save wrote{f', with {listed(entries)}' if entries else ''}"
            state.record.findings.append(finding("unloadable-file", detail, path))


def _check_one_step(state: TrainingState, checkpoint: Checkpoint) -> None:
    """The loader takes an optimizer of another step without a word, and one of another model until its first update."""
    optimizer, scheduler = (state.contents.get(name) for name in ("optimizer.pt", "scheduler.pt"))
    if optimizer is None or scheduler is None or state.record.findings:
        return
    findings = state.record.findings
    shapes = {tuple(sorted(tensor.shape)) for tensor in checkpoint.weights.values()}
    averages = {
        tuple(sorted(tensor.shape))
        for name, tensor in state.record.moments
        if len(tensor.shape) > 1 and name.endswith("exp_avg") and tensor.dtype.size > 1
    }
    # A projecting optimizer, such as GaLore, keeps smaller averages that have one side of their weight.
    sides = {size for shape in shapes for size in shape[-2:]}
    if shapes and len(averages) > 1 and not averages & shapes and any(not sides & set(shape) for shape in averages):
        detail = "optimizer.pt has averages for other shapes than the weights have, so it is of another model"
        findings.append(finding("foreign-shard", detail, optimizer.path))
    with reading(optimizer.path):
        rates = [group.get("lr") for group in optimizer.root["param_groups"]]
    updates, scheduled = step_of_optimizer(optimizer), scheduler.number(scheduler.root.get("last_epoch"))
    last_rates = scheduler.root.get("_last_lr")
    if None not in (updates, scheduled) and updates != scheduled:
        detail = f"optimizer.pt is at step {updates} and scheduler.pt at step {scheduled}"
        # The counts alone part when an optimizer is reset. The learning rate is the same in any one save.
        other_rates = (
            isinstance(last_rates, list) and all(type(rate) is float for rate in rates) and rates != last_rates
        )
        findings.append(finding("mixed-steps" if other_rates else "step-counts", detail, optimizer.path))
    elif updates is not None:
        _check_global_step(state, updates)


def _check_global_step(state: TrainingState, updates: int) -> None:
    """A skipped update or a reset leaves the optimizer behind. It is ahead only if a run began with an older one."""
    step, named = state.record.step, named_step(state.folder.resolve().name)
    if step is None or step == updates:
        return
    is_mixed = named != step if updates > step else named == updates
    if is_mixed or not state.has("scaler.pt"):
        detail = f"optimizer.pt is at step {updates} and {TRAINER_STATE} at step {step}"
        code = "mixed-steps" if is_mixed else "step-counts"
        state.record.findings.append(finding(code, detail, state.folder / TRAINER_STATE))
