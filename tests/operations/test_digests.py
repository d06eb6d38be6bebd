import pytest
import torch

from pytest_accelsmoke.operations import digests
from pytest_accelsmoke.operations.digests import checksum, weighted_sum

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


@pytest.fixture(params=["checksum", "sum", "sum in blocks"])
def digest(request, monkeypatch):
    monkeypatch.setattr(digests, "_BLOCK", 7 if request.param == "sum in blocks" else 1000)
    return checksum if request.param == "checksum" else lambda tensor: int(weighted_sum(tensor))


def test_only_the_values_count_and_not_their_layout(digest):
    for tensor in TENSORS:
        assert digest(tensor) == digest(tensor.resolve_conj().clone(memory_format=torch.contiguous_format)), tensor


def test_every_single_bit_changes_the_digest(digest):
    values = VALUES[:2]
    seen = {digest(values)}
    for place in range(values.numel()):
        for bit in range(32):
            changed = values.clone()
            changed.view(-1).view(torch.int32)[place] ^= torch.tensor(1, dtype=torch.int32) << bit
            seen.add(digest(changed))

    assert len(seen) == 1 + 32 * values.numel()


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_equal_errors_and_swaps_do_not_cancel(digest, dtype):
    values = VALUES.to(dtype)
    two_signs = values.clone()
    two_signs[0, :2] *= -1

    assert len({digest(tensor) for tensor in (values, -values, two_signs, values.flip(0))}) == 4
