"""Time and memory of `accelsmoke explain` on a large job's flight-recorder dumps, beside only unpickling them.

python benchmarks/explain_dumps.py [--ranks 4096] [--entries 2000]
"""

import argparse
import os
import pickle
import sys
import tempfile
from pathlib import Path

from explain_speed import EXPLAIN, run

UNPICKLE = (
    "import pathlib, pickle, sys\nfor path in pathlib.Path(sys.argv[1]).iterdir(): pickle.loads(path.read_bytes())"
)
NODE = 8


def dump(node: int, ranks: int, entries: int) -> bytes:
    """A rank that takes turns between its node's group and the whole job's."""
    groups = [(str(node + 1), "TENSOR_PARALLEL"), ("0", "default_pg")]
    records = [
        {
            "record_id": record,
            "pg_id": 1 - record % 2,
            "process_group": groups[record % 2],
            "thread_name": "python",
            "thread_id": "139770493922176",
            "collective_seq_id": record // 2 + 1,
            "p2p_seq_id": 0,
            "op_id": record // 2 + 1,
            "profiling_name": "nccl:all_reduce",
            "time_created_ns": 1758610505947721376 + record,
            "input_sizes": [[4096, 1, 5120]],
            "input_dtypes": ["BFloat16"],
            "output_sizes": [[4096, 1, 5120]],
            "output_dtypes": ["BFloat16"],
            "state": "completed",
            "time_discovered_started_ns": None,
            "time_discovered_completed_ns": None,
            "retired": True,
            "timeout_ms": 600000,
            "is_p2p": False,
        }
        for record in range(entries)
    ]
    if entries % 2 == 0:
        records[-1].update(state="scheduled", retired=False)
    members = {"0": range(ranks), str(node + 1): range(node * NODE, (node + 1) * NODE)}
    config = {name: {"name": name, "ranks": str(list(group))} for name, group in members.items()}
    return pickle.dumps({"version": "2.10", "pg_config": config, "pg_status": {}, "entries": records}, 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=4096)
    parser.add_argument("--entries", type=int, default=2000)
    options = parser.parse_args()
    stalled, entries = options.ranks // 3, options.entries // 2 * 2
    with tempfile.TemporaryDirectory() as folder:
        for node in range(options.ranks // NODE):
            paths = [Path(folder, f"trace_{rank}") for rank in range(node * NODE, (node + 1) * NODE)]
            paths[0].write_bytes(dump(node, options.ranks, entries))
            for path in paths[1:]:
                os.link(paths[0], path)
        Path(folder, f"trace_{stalled}").unlink()
        Path(folder, f"trace_{stalled}").write_bytes(dump(stalled // NODE, options.ranks, entries - 1))
        floor = run([sys.executable, "-c", UNPICKLE, folder])[0]
        seconds, megabytes, output = run([*EXPLAIN, folder])
    if f"wait for rank {stalled}:" not in output:
        sys.exit("the stalled rank was not named")
    print(f"{seconds:.1f} s, {megabytes:.0f} MB, {seconds / floor:.2f} times the unpickling alone")


if __name__ == "__main__":
    main()
