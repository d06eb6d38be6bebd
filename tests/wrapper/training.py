"""A small job over gloo, in which one rank goes wrong at step 3: `training.py FAULT RANK [TIMEOUT]`."""

import os
import signal
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist


def go_wrong(fault, value):
    if fault == "sleep":
        time.sleep(600)
    elif fault == "raise":
        raise KeyError("labels")
    elif fault == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    elif fault == "allocate":
        return [bytearray(b"x") * 50_000_000 for _ in range(40)]
    elif fault == "broadcast":
        dist.broadcast(value, src=0)
    elif fault.startswith("break:"):
        Path(fault.partition(":")[2]).touch()
        os.abort()
    return None


def main(fault, faulty_rank, timeout="600"):
    dist.init_process_group("gloo")
    group = dist.group.WORLD
    dist.barrier()
    # Only now, since the ranks may start far apart on a busy machine.
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=float(timeout)), group)
    value = torch.ones(4)
    for step in range(6):
        if step == 3 and dist.get_rank() == int(faulty_rank):
            go_wrong(fault, value)
        dist.all_reduce(value)
        print(f"step {step} loss 1.0", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
