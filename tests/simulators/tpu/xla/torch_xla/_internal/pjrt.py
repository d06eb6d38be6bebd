import os

import torch_xla


def initialize_multiprocess(local_rank, local_world_size):
    hosts = os.environ.get("TPU_PROCESS_BOUNDS") or os.environ["TPU_HOST_BOUNDS"]
    chips = os.environ.get("TPU_CHIPS_PER_PROCESS_BOUNDS") or os.environ["TPU_CHIPS_PER_HOST_BOUNDS"]
    bounds = [int(one) * int(other) for one, other in zip(hosts.split(","), chips.split(","), strict=True)]
    ports = range(8476, 8476 + local_world_size)
    names = os.environ["TPU_WORKER_HOSTNAMES"].split(",")
    defaults = {
        "TPU_CHIPS_PER_PROCESS_BOUNDS": "1,1,1",
        "TPU_PROCESS_BOUNDS": ",".join(map(str, bounds)) + (",2" if torch_xla.generation == 7 else ""),
        "CLOUD_TPU_TASK_ID": int(os.environ["TPU_WORKER_ID"]) * local_world_size + local_rank,
        "TPU_PROCESS_ADDRESSES": ",".join(f"{name}:{port}" for name in names for port in ports),
        "TPU_VISIBLE_CHIPS": local_rank,
        "TPU_PROCESS_PORT": ports[local_rank],
    }
    for name, value in defaults.items():
        os.environ.setdefault(name, str(value))
    torch_xla.devices()
