import torch.distributed as dist
from simulated_device.collectives import Library

dist.Backend.register_backend("xla", Library, devices=["tpu"])
