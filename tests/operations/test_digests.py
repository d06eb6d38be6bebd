import pytest
import torch

from pytest_accelsmoke.operations import digests
from pytest_accelsmoke.operations.digests import digest_on_device, digest_on_host

VALUES = torch.randn(6, 10, generator=torch.Generator().manual_seed(0))
TENSORS = [
    *(VALUES.to(dtype) for dtype in (torch.float32, torch.float64, torch.bfloat16, torch.int8, torch.complex64)),
    VALUES > 0,
    VALUES.t(),
    VALUES.half()[1:, 1::2],
    VALUES[2:3, 3],
    VALUES[0, 0].double(),
    VALUES[:1].expand(3, 10),
    torch.complex(VALUES, VALUES).conj(),
]


@pytest.mark.parametrize("block", [digests._BLOCK, 7])
@pytest.mark.parametrize("tensor", TENSORS, ids=lambda tensor: f"{tensor.dtype}{tensor.stride()}")
def test_host_and_device_agree_whatever_the_layout(tensor, block, monkeypatch):
    monkeypatch.setattr(digests, "_BLOCK", block)
    monkeypatch.setattr(digests, "_weights_on", digests._weights_on.__wrapped__)
    packed = tensor.resolve_conj().contiguous()

    assert digest_on_host(tensor) == digest_on_host(packed) == int(digest_on_device(tensor)) % 2**64


def test_every_single_bit_changes_the_digest():
    seen = {digest_on_host(VALUES)}
    for place in range(VALUES.numel()):
        for bit in range(32):
            changed = VALUES.clone()
            changed.view(-1).view(torch.int32)[place] ^= torch.tensor(1, dtype=torch.int32) << bit
            seen.add(digest_on_host(changed))

    assert len(seen) == 1 + 32 * VALUES.numel()


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_equal_errors_and_swaps_do_not_cancel(dtype):
    values = VALUES.to(dtype)
    two_signs = values.clone()
    two_signs[0, :2] *= -1

    assert len({digest_on_host(tensor) for tensor in (values, -values, two_signs, values.flip(0))}) == 4
