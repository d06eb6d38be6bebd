"""`accelsmoke checkpoint` beside a plain CRC pass and beside DeepSpeed's own zero_to_fp32.

    python benchmarks/checkpoint_speed.py DIR

Needs deepspeed, torch, safetensors, GNU time and 20 GB in DIR, where the checkpoints stay to be used again.
The sides take turns, with the files in the page cache, and the median of each is shown. Exits 1 on a missed target.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from checkpoint_conformance import Case, join_group, on_ranks, train_and_save
from torch import nn
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

LEAST_SPEEDUP = 2.5
CRC_PASS = """
import pathlib, sys, zlib
for path in pathlib.Path(sys.argv[1]).glob("*/*.pt"):
    with path.open("rb") as file:
        crc = 0
        while chunk := file.read(1 << 20):
            crc = zlib.crc32(chunk, crc)
"""
# The disk's own time for as many bytes as a merge writes. zero_to_fp32 does not wait for the disk.
WRITE_AND_FLUSH = """
import os, pathlib, sys
out, megabytes, chunk = pathlib.Path(sys.argv[1]), int(sys.argv[2]), os.urandom(1_000_000)
out.mkdir()
with (out / "bytes").open("wb", buffering=0) as file:
    for _ in range(megabytes):
        file.write(chunk)
    os.fsync(file.fileno())
"""


class HundredMillion(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(25_000, 1024)
        self.layers = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(72)))

    def forward(self, tokens):
        return self.layers(self.embed(tokens)).float().square().mean()


def save_hundred_million(rank, ranks, rendezvous, case, folder):
    join_group(rank, ranks, rendezvous)
    torch.manual_seed(0)
    train_and_save(HundredMillion(), case, folder)


def repeat_stage3(source, folder, times):
    """A model of `times` copies, each a sub-group with its own Adam state. Training one would take 16 GB or more."""
    tag = (source / "latest").read_text()
    (folder / tag).mkdir(parents=True, exist_ok=True)
    for path in (source / tag).iterdir():
        content, *_ = copies = [torch.load(path, weights_only=False, mmap=True) for _ in range(times)]
        if "param_shapes" in content:
            for entries in (content["module"], *content["param_shapes"]):
                repeated = {f"parts.{copy}.{name}": value for copy in range(times) for name, value in entries.items()}
                entries.clear()
                entries.update(repeated)
        else:
            states = [copy["optimizer_state_dict"] for copy in copies]
            states[0]["fp32_flat_groups"] = [state["fp32_flat_groups"][0] for state in states]
            adam = [state["optimizer_state_dict"]["state"][0] for state in states]
            states[0]["optimizer_state_dict"]["state"] = dict(enumerate(adam))
        torch.save(content, folder / tag / path.name)
    shutil.copyfile(source / "latest", folder / "latest")


def measure(arguments):
    """Seconds and peak megabytes. GNU time stands between, since a fork of this process would start as large as it."""
    with tempfile.NamedTemporaryFile("r") as peak:
        command = ["time", "--format=%M", f"--output={peak.name}", sys.executable, *arguments]
        start = time.perf_counter()
        subprocess.run(command, check=True, capture_output=True)
        return time.perf_counter() - start, int(peak.read()) * 1024 / 1e6


def compare(checkpoint, rounds, megabytes_out):
    out = checkpoint.with_name("out")
    ours = ["-m", "pytest_accelsmoke", "checkpoint"]
    sides = {
        "plain CRC pass": ["-c", CRC_PASS, checkpoint],
        "verify --quick": [*ours, "verify", checkpoint, "--quick"],
        "verify": [*ours, "verify", checkpoint],
        "merge": [*ours, "merge", checkpoint, out],
        "write and flush": ["-c", WRITE_AND_FLUSH, out, str(megabytes_out)],
        "zero_to_fp32": ["-m", "deepspeed.utils.zero_to_fp32", checkpoint, out, "--safe_serialization"],
    }
    runs = {name: [] for name in sides}
    for _ in range(rounds):
        for name, arguments in sides.items():
            measure(sides["plain CRC pass"])  # The last side's output may have pushed the files out of the cache.
            runs[name].append(measure(arguments))
            shutil.rmtree(out, ignore_errors=True)
    seconds = {name: statistics.median(run[0] for run in own) for name, own in runs.items()}
    peak = {name: max(run[1] for run in own) for name, own in runs.items()}
    print(f"\n{checkpoint.name}, {sum(path.stat().st_size for path in checkpoint.rglob('*.pt')) / 1e9:.1f} GB")
    for name in sides:
        print(f"  {name:<16}{seconds[name]:7.2f} s {peak[name]:7.0f} MB")
    targets = [
        ("verify --quick, seconds", seconds["verify --quick"], 0.5),
        ("verify / CRC pass, time", seconds["verify"] / seconds["plain CRC pass"], 2),
        ("verify, MB", peak["verify"], 200),
        ("merge / zero_to_fp32, time", seconds["merge"] / seconds["zero_to_fp32"], 1 / LEAST_SPEEDUP),
        ("merge / zero_to_fp32, memory", peak["merge"] / peak["zero_to_fp32"], 1 / 3),
    ]
    for name, value, limit in targets:
        print(f"  {name:<30}{value:7.2f}  (at most {limit:.3g}){'' if value <= limit else '  MISSED'}", flush=True)
    return all(value <= limit for _, value, limit in targets)


def save_rank_files(rank, ranks, rendezvous, folder, times):
    """What each FSDP2 rank writes with torch.save, for a model of `times` copies."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("gloo", init_method=f"file://{rendezvous}", rank=rank, world_size=ranks)
    mesh = init_device_mesh("cpu", (ranks,))
    state = {
        f"parts.{copy}.{name}": distribute_tensor(value, mesh, [Shard(0)], src_data_rank=None)
        for copy in range(times)
        for name, value in HundredMillion().state_dict().items()
    }
    folder.mkdir(parents=True, exist_ok=True)
    torch.save(state, folder / f"model_world_size_{ranks}_rank_{rank}.pt")


def memory_stays_flat(folder):
    """Merge FSDP rank files of two sizes, for which DeepSpeed has no merger."""
    peaks = []
    for times in (1, 4):
        source, out = folder / f"fsdp-{times}00M", folder / "out"
        if not source.exists():
            on_ranks(save_rank_files, 2, source, times)
        seconds, peak = measure(["-m", "pytest_accelsmoke", "checkpoint", "merge", source, out])
        shutil.rmtree(out)
        peaks.append(peak)
        print(f"\n{source.name}: merge {seconds:.2f} s, {peak:.0f} MB", end="")
    growth = peaks[1] / peaks[0]
    print(f"\n  memory for 4 times the weights {growth:.2f}  (at most 1.25){'' if growth <= 1.25 else '  MISSED'}")
    return growth <= 1.25


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--small", action="store_true", help="leave out the checkpoint of a billion parameters")
    options = parser.parse_args()
    os.environ["DS_ACCELERATOR"] = "cpu"
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed package is compiled, as DeepSpeed is.
    stage3, stage2, billion = (options.folder / name for name in ("zero3-100M", "zero2-bf16-100M", "zero3-1B"))
    for folder, case in ((stage3, Case(3, steps=1)), (stage2, Case(2, "bf16", steps=1))):
        if not (folder / "latest").exists():
            on_ranks(save_hundred_million, 2, case, folder)
    megabytes = 4 * sum(parameter.numel() for parameter in HundredMillion().parameters()) // 1_000_000
    met = [compare(folder, options.rounds, megabytes) for folder in (stage3, stage2)]
    met.append(memory_stays_flat(options.folder))
    if not options.small:
        if not (billion / "latest").exists():
            repeat_stage3(stage3, billion, 10)
        met.append(compare(billion, options.rounds, 10 * megabytes))
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
