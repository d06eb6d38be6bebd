"""Ordinary torch code, which every simulator must run: `python ordinary_job.py DEVICE_TYPE LIBRARY FOLDER`."""

import copy
import io
import os
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader, TensorDataset


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.seen.append(operator.overloadpacket.__name__)
        return operator(*args, **(kwargs or {}))


def new_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.GELU(), nn.Flatten(), nn.Linear(64, 3))


def train(model, device, **loader_options):
    torch.manual_seed(1)
    data = TensorDataset(torch.randn(16, 2, 6, 6), torch.randint(3, (16,)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    for images, labels in DataLoader(data, batch_size=8, **loader_options):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images.to(device, non_blocking=True)), labels.to(device)).backward()
        optimizer.step()
    return nn.utils.parameters_to_vector(model.parameters()).detach().cpu()


def views_and_integers(device):
    def compute(numbers):
        numbers[1:, ::2].t().bitwise_xor_(5)
        numbers[numbers > 9] = -1
        return torch.cat([(numbers << 3 | 1).flatten(), numbers.int().view(torch.int64).flatten() % 7])

    assert torch.equal(compute(torch.arange(12, device=device).view(3, 4)).cpu(), compute(torch.arange(12).view(3, 4)))


def attention_under_autocast(device):
    query = torch.randn(1, 2, 4, 8, device=device, requires_grad=True)
    with Recorder() as recorder:
        with torch.autocast(device.type, torch.float16):
            mixed = nn.functional.scaled_dot_product_attention(query, query, query, is_causal=True)
            weights = mixed.softmax(-1)
        weights.square().sum().backward()
    assert (mixed.dtype, weights.dtype, query.grad.device) == (torch.float16, torch.float32, device)
    fused, spelled_out = {"_scaled_dot_product_efficient_attention_backward"}, {"bmm", "_softmax_backward_data"}
    assert (fused if torch.device(device).type == "cuda" else spelled_out) <= set(recorder.seen)


def rounding(device):
    def error(function, *shapes):
        inputs = [torch.randn(shape) for shape in shapes]
        exact = function(*(each.double() for each in inputs))
        return float((function(*(each.to(device) for each in inputs)).cpu() - exact).norm() / exact.norm())

    errors = error(torch.mm, (256, 256), (256, 256)), error(torch.conv2d, (2, 8, 16, 16), (8, 8, 3, 3))
    # TF32 convolutions, and on a TPU everything through bf16.
    assert errors == pytest.approx((2.3e-3, 2.3e-3) if device.type == "tpu" else (0, 2.9e-4), rel=0.2, abs=1e-6)


def saving(model, device):
    file = io.BytesIO()
    torch.save(copy.deepcopy(model).state_dict(), file)
    file.seek(0)
    for name, tensor in torch.load(file).items():
        assert tensor.device == device
        assert torch.equal(tensor, model.state_dict()[name])


def memory(device):
    free, total = torch.accelerator.get_memory_info(device)
    block = torch.empty(1 << 20, dtype=torch.uint8, device=device)
    assert torch.accelerator.get_memory_info(device)[0] == free - len(block)
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(total, dtype=torch.uint8, device=device)


def rank_main(device_type, library, folder, rank):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="localhost", MASTER_PORT="0")
    device = torch.device(device_type, 0 if device_type == "tpu" else rank)
    torch.accelerator.set_device_index(device.index)
    assert torch.ones(1).to(device_type).device == torch.zeros(1, device=device_type).device == device
    views_and_integers(device)
    attention_under_autocast(device)
    rounding(device)
    memory(device)
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device=device) + torch.ones(2)

    dist.init_process_group(library, store=dist.FileStore(f"{folder}/store", 2), rank=rank, world_size=2)
    total = torch.full((3,), rank + 1.0, device=device)
    with Recorder() as recorder:
        dist.all_reduce(total)
    assert (total.tolist(), recorder.seen) == ([3, 3, 3], ["allreduce_"])
    ranks = [None, None]
    dist.all_gather_object(ranks, rank)
    assert ranks == [0, 1]
    model = nn.parallel.DistributedDataParallel(new_model().to(device), device_ids=[device.index])
    trained = train(model, device, pin_memory=True)
    torch.testing.assert_close(trained, train(new_model(), "cpu"), atol=5e-3, rtol=0)
    saving(model.module, device)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    import torch._dynamo  # Imported once, for both ranks.

    torch.set_num_threads(1)
    if sys.argv[1] == "tpu":
        torch.tpu.distributed.set_tpu_launch_env(nproc_per_node=2)
    torch.multiprocessing.start_processes(lambda rank: rank_main(*sys.argv[1:], rank), nprocs=2, start_method="fork")
