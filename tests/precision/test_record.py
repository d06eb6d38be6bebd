import json
import math
import weakref

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from pytest_accelsmoke import precision
from pytest_accelsmoke.errors import InputError
from pytest_accelsmoke.precision import Recorder
from pytest_accelsmoke.precision.record.statistics import summarise
from tests.precision.resnet import small_resnet, train
from tests.precision.support import operations, planted_line, record


def test_an_operation_has_its_name_place_and_statistics(tmp_path):
    x = torch.tensor([[3.0, -4.0], [torch.nan, torch.inf]])
    with Recorder(tmp_path):
        x * 2  # planted: product
    _, line, _ = (tmp_path / "rank0/operations.jsonl").read_text().splitlines()
    fields = json.loads(line)
    assert (fields["op"], fields["source"]) == ("aten.mul.Tensor", planted_line("product", __file__))
    summary = {"shape": [2, 2], "dtype": "float32", "nan": 1, "inf": 1}
    assert fields["inputs"] == [{**summary, "min": -4, "max": 3, "mean": -0.5, "norm": 5}]
    assert fields["outputs"] == [{**summary, "min": -8, "max": 6, "mean": -1, "norm": 10}]


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.int64])
@pytest.mark.parametrize("shape", [(5, 3), (40, 50), (700, 400)])
def test_summaries_are_those_of_float64(dtype, shape):
    x = (torch.randn(shape) * 1000 + 300).to(dtype)
    for view in (x, x.t(), x[::2, 1:]):
        wide = view.double()
        expected = [float(value) for value in (wide.min(), wide.max(), wide.mean(), wide.norm())]
        assert list(summarise([view])[0][:4]) == pytest.approx(expected, rel=1e-5, abs=1e-3)


def test_a_script_that_makes_numpy_raise_is_still_recorded(tmp_path):
    x = torch.tensor([1.0, 1e-30, -1e-30])
    with np.errstate(all="raise"):
        (op,) = operations(record(tmp_path, x.neg))
    assert op.outputs[0].summary.norm == 1


@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_the_norm_survives_squares_that_leave_float32(size):
    assert summarise([torch.full((400,), size)])[0].norm == pytest.approx(20 * size, rel=1e-6, abs=0)


def test_the_backward_pass_has_the_module_and_line_of_its_forward(tmp_path):
    model = small_resnet("scale")
    ops = operations(record(tmp_path, lambda: train(model)))
    backward = [op.place for op in ops if op.place.phase == "backward"]
    convolutions = [place.site.module for place in backward if place.op == "aten.convolution_backward.default"]
    assert set(convolutions) == {f"ResNet.{name}" for name, m in model.named_modules() if isinstance(m, nn.Conv2d)}
    assert [place.site.source for place in backward if place.op == "aten.mul.Tensor"] == [planted_line("scale")]
    assert ops[-1].place.phase == "optimizer"


def test_module_paths_survive_checkpointing_and_a_direct_forward(tmp_path):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = nn.Linear(3, 3)

        def forward(self, x):
            return checkpoint(self.inner, x, use_reentrant=True)

    ops = operations(record(tmp_path, lambda: Net().forward(torch.ones(2, 3, requires_grad=True)).sum().backward()))
    products = [(op.place.phase, op.place.site.module) for op in ops if op.kind == "matmul"]
    assert products == [("forward", "Net.inner")] + [("backward", "Net.inner")] * 3


@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
def test_recording_changes_no_result(tmp_path, autocast):
    def run():
        model = small_resnet()
        model.fc = nn.Sequential(nn.Dropout(), model.fc)
        return train(model, 2, autocast=autocast), list(model.state_dict().values())

    losses, weights = run()
    with Recorder(tmp_path, tensors=True, overflow=True, reference="cpu"):
        recorded_losses, recorded_weights = run()
    assert recorded_losses == losses
    assert all(map(torch.equal, recorded_weights, weights))


def test_an_input_is_measured_again_after_any_kind_of_write(tmp_path):
    x, shared = torch.ones(4), torch.ones(4)
    array = shared.numpy()
    with Recorder(tmp_path, ops="sum") as recorder:
        x.sum(), shared.sum()
        x[1:].mul_(2)
        array[:] = 7
        x.sum(), shared.sum()
        x.data.add_(1)
        x.sum()
        recorder.stop()
        x.zero_()
        recorder.start()
        x.sum()
    assert [op.inputs[0].summary.max for op in operations(tmp_path)] == [1, 1, 2, 7, 3, 0]


def test_uninitialised_memory_is_not_measured(tmp_path):
    with Recorder(tmp_path):
        buffer = torch.empty(2, 3)
        buffer[0] = torch.ones(3)
        buffer.clone()
    _, written, cloned = operations(tmp_path)
    assert written.outputs[0].summary.mean == 1
    assert cloned.inputs[0].summary is cloned.outputs[0].summary is None


def test_unusual_tensors_pass_through(tmp_path):
    with Recorder(tmp_path, tensors=True, overflow=True, reference="cpu") as recorder:
        torch.ones(0, 3) * 2
        torch.ones(3, device="meta") * 2
        torch.fft.fft(torch.arange(4.0)).conj() * 2
        torch.ones(3).to(torch.float8_e4m3fn).float()
        torch.eye(3).to_sparse() * 2
        nn.Embedding(5, 2, sparse=True)(torch.tensor([1, 1])).sum().backward()
        torch.vmap(torch.func.grad(torch.sin))(torch.ones(3))
        torch.add(torch.ones(3), 1, out=torch.empty(0))
        torch.ones(2).resize_(9)
        with torch.inference_mode():
            nn.Linear(3, 2)(torch.ones(1, 3)).half().reshape(-1)
    assert not recorder.failures
    assert {"aten._fft_r2c.default", "aten.linear.default"} <= {op.place.op for op in operations(tmp_path)}


@pytest.mark.parametrize("options", [{}, {"tensors": True}, {"overflow": True}, {"reference": "cpu"}])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_gradient_of_zeros_that_has_no_memory_is_recorded(tmp_path, options, dtype):
    x = torch.ones(2, 2, dtype=dtype, requires_grad=True)
    with Recorder(tmp_path, **options) as recorder:
        (x @ x).sgn().sum().backward()
    zeros = next(op for op in operations(tmp_path) if "zerotensor" in op.place.op)
    assert (zeros.outputs[0].summary.peak, x.grad.any(), recorder.failures) == (0, False, [])


def test_no_tensor_is_kept_alive(tmp_path):
    with Recorder(tmp_path, overflow=True, reference="cpu"):
        x = torch.ones(3) * 2
        references = weakref.ref(x), weakref.ref(x.untyped_storage())
        del x
        assert [reference() for reference in references] == [None, None]


def test_stored_values_open_with_safetensors(tmp_path):
    x = torch.randn(3, 5).bfloat16()
    before = x.clone()
    with Recorder(tmp_path, tensors=True):
        x.t().mul_(2)
    (op,) = operations(tmp_path)
    stored = [load_file(tmp_path / "rank0" / operand.file)["values"] for operand in (*op.inputs, *op.outputs)]
    assert all(map(torch.equal, stored, [before.t(), x.t()]))


def test_past_the_size_cap_only_summaries_are_kept(tmp_path):
    with Recorder(tmp_path, tensors=True, max_size="10k") as recorder:
        for _ in range(5):
            torch.ones(1000)
    assert [bool(op.outputs[0].file) for op in operations(tmp_path)] == [True, True, False, False, False]
    assert sum(path.stat().st_size for path in tmp_path.rglob("*.safetensors")) <= 10240
    assert [finding.code for finding in recorder.findings] == ["size-cap"]


def places(tmp_path, steps=1, **scope):
    model = small_resnet()
    return [op.place for op in operations(record(tmp_path, lambda: train(model, steps), **scope))]


def test_scope_by_operation(tmp_path):
    names = {place.op for place in places(tmp_path, ops="Conv2d, aten::addmm")}
    assert names == {"aten.convolution.default", "aten.convolution_backward.default", "aten.addmm.default"}


def test_scope_by_module(tmp_path):
    modules = {place.site.module for place in places(tmp_path, modules=["layer1.1.bn*", "ResNet.fc", "layer"])}
    assert modules == {"ResNet.layer1.1.bn1", "ResNet.layer1.1.bn2", "ResNet.fc"}


def test_scope_by_range_covers_both_passes_of_each_step(tmp_path):
    found = places(tmp_path, 2, first="layer2", last="layer3")
    expected = {(s, p, layer) for s in (0, 1) for p in ("forward", "backward") for layer in ("layer2", "layer3")}
    assert {(place.step, place.phase, place.site.module.split(".")[1]) for place in found} == expected


def test_scope_by_kind_phase_and_step(tmp_path):
    model = small_resnet()
    record(tmp_path, lambda: train(model, 3), kinds="pooling", phases="backward", steps="1-2")
    found = [(op.place.step, op.place.op) for op in operations(tmp_path)]
    assert found == [(step, "aten.max_pool2d_with_indices_backward.default") for step in (1, 2)]


def test_a_rank_that_was_not_chosen_writes_nothing(tmp_path, monkeypatch):
    for rank in "01":
        monkeypatch.setenv("RANK", rank)
        record(tmp_path, lambda: torch.ones(1), ranks=[1])
    assert [folder.name for folder in tmp_path.iterdir()] == ["rank1"]


def test_full_stacks_on_request(tmp_path):
    (op,) = operations(record(tmp_path, lambda: torch.ones(1), stacks=True))
    assert any(frame.endswith("in test_full_stacks_on_request") for frame in op.stack)


@pytest.mark.parametrize(
    ("step_by", "by_hand", "expected"),
    [
        ("auto", False, [0, 0, 1, 1]),
        ("auto", True, [0, 1, 2, 3]),
        ("optimizer", False, [0, 0, 1, 1]),
        ("loader", False, [0, 1, 2, 3]),
        ("manual", False, [0, 0, 0, 0]),
        ("manual", True, [0, 1, 2, 3]),
    ],
)
def test_what_advances_the_step(tmp_path, step_by, by_hand, expected):
    weight = torch.ones(1, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0.1)
    with Recorder(tmp_path, ops="sin", step_by=step_by):
        for number, batch in enumerate(DataLoader(range(4))):
            (weight * batch.sin()).backward()
            if number % 2:
                optimizer.step()
            if by_hand:
                precision.step()
    assert [op.place.step for op in operations(tmp_path)] == expected


def test_a_seed_fixes_the_generators_and_is_taken_back(tmp_path):
    drawn = []
    for name in "ab":
        with Recorder(tmp_path / name, seed=3):
            assert torch.are_deterministic_algorithms_enabled()
            drawn.append(torch.rand(()).item())
    assert drawn[0] == drawn[1]
    assert not torch.are_deterministic_algorithms_enabled()


def test_recording_nothing_is_an_error(tmp_path):
    with pytest.raises(InputError, match="no operation"):
        record(tmp_path, lambda: torch.ones(1), modules="misspelt")


def test_an_earlier_dump_is_not_overwritten(tmp_path):
    record(tmp_path, lambda: torch.ones(1))
    with pytest.raises(InputError, match="already holds a dump"):
        record(tmp_path, lambda: torch.zeros(1))
    assert operations(tmp_path)[0].outputs[0].summary.norm == 1


def test_an_exception_leaves_no_hook_behind(tmp_path):
    with pytest.raises(RuntimeError, match="shapes"):
        record(tmp_path, lambda: nn.Linear(2, 2)(torch.ones(1, 3)))
    assert not torch._C._len_torch_dispatch_stack()
    assert not nn.modules.module._global_forward_pre_hooks


def test_a_dump_that_cannot_be_written_is_an_error_of_ours(tmp_path):
    def work():
        torch.ones(0)
        (tmp_path / "rank0/tensors").touch()
        torch.ones(1)

    with pytest.raises(InputError, match="cannot write the dump"):
        record(tmp_path, work, tensors=True)


def test_compiled_code_is_seen(tmp_path):
    compiled = torch.compile(lambda x: x.sin().cos(), fullgraph=True, backend="eager")
    ops = operations(record(tmp_path, lambda: compiled(torch.ones(1))))
    assert [op.place.op for op in ops[1:]] == ["aten.sin.default", "aten.cos.default"]


def test_the_fixture(accel_precision):
    with accel_precision:
        torch.ones(1)
        accel_precision.step()
        torch.ones(1) / 0
    assert [(finding.code, finding.step) for finding in accel_precision.failures] == [("overflow", 1)]
    with accel_precision(ops="sqrt") as recorder:
        torch.full((1,), 2.0).sqrt()
    assert operations(recorder.out)[0].outputs[0].summary.max == pytest.approx(math.sqrt(2))
