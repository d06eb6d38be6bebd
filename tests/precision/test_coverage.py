"""A run passes only on what it looked at, and says what it left out or could not do."""

import itertools

import pytest
import torch
from accelerate.data_loader import DataLoaderShard
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader

from pytest_accelsmoke.errors import InputError
from pytest_accelsmoke.precision import Recorder
from pytest_accelsmoke.precision.coverage import Coverage, missing_ranks
from pytest_accelsmoke.precision.options import Options
from tests.precision.support import operations, planted_line, record

pytestmark = pytest.mark.filterwarnings("ignore:.*does not have a deterministic implementation")

BATCHES = torch.arange(4.0)[:, None]


def warnings_of(work, **options):
    with Recorder(**{"overflow": True, **options}) as recorder:
        work()
    return [finding for finding in recorder.findings if finding.severity == "warn"]


def normalised_ahead(loader):
    batches = []
    for batch in loader:
        batches.append(batch * 2 / 2)
        if len(batches) > 2:
            yield batches.pop(0)
    yield from batches


@pytest.mark.parametrize(
    "batches",
    [
        lambda: DataLoader(BATCHES),
        lambda: DataLoaderShard(BATCHES, device=torch.device("cpu")),
        lambda: (first for first, _ in zip(DataLoader(BATCHES), DataLoader(BATCHES), strict=True)),
        lambda: itertools.chain(DataLoader(BATCHES[:2]), DataLoader(BATCHES[2:])),
    ],
    ids=["plain", "accelerate", "two loaders", "two epochs"],
)
def test_a_step_by_the_loader_is_the_work_on_one_batch(tmp_path, batches):
    model = nn.Linear(1, 1)
    record(tmp_path, lambda: [model(batch) for batch in batches()], step_by="loader", ops="addmm")
    assert [(op.place.step, op.inputs[1].summary.max) for op in operations(tmp_path)] == [(n, n) for n in range(4)]


def test_what_a_prefetcher_computes_does_not_end_a_step(tmp_path):
    model = nn.Linear(1, 1)
    record(tmp_path, lambda: list(map(model, normalised_ahead(DataLoader(BATCHES)))), step_by="loader", ops="addmm")
    assert [op.place.step for op in operations(tmp_path)][:3] == [0, 1, 2]


def one_step():
    model = nn.Sequential(nn.Linear(2, 2), nn.Tanh())
    loss = model(torch.ones(2)).sum()
    loss.backward()
    torch.optim.SGD(model.parameters()).step()
    loss.detach().mul(2)


def set_up_in_a_step_of_its_own():
    with Recorder(overflow=True, steps=0) as recorder:
        model = nn.Linear(2, 2)
        recorder.step()
        model(torch.ones(2))


@pytest.mark.parametrize(
    ("work", "cause"),
    [
        (set_up_in_a_step_of_its_own, "only outside the chosen steps"),
        (lambda: warnings_of(lambda: nn.init.trunc_normal_(nn.Linear(2, 2).weight)), "it never ran"),
        (lambda: warnings_of(lambda: torch.ones(2, device="meta").exp()), "floating-point"),
        (lambda: warnings_of(lambda: torch.arange(3).float(), ops="arange"), "floating-point"),
        (lambda: warnings_of(lambda: torch.randn(3), reference="cpu"), "could be repeated"),
    ],
)
def test_a_run_that_watched_nothing_is_refused(work, cause):
    with pytest.raises(InputError, match=cause):
        work()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"modules": "0,tanhh"}, "is called tanhh"),
        ({"ops": "addmm,conv2d"}, "is called conv2d"),
        ({"first": "0", "last": "head"}, "is called head"),
        ({"steps": "0,7-9"}, "before step 7"),
    ],
)
def test_a_part_of_the_scope_that_never_ran_is_listed(options, words):
    (warning,) = warnings_of(one_step, **options)
    assert warning.code == "not-watched"
    assert words in warning.message


def test_a_scope_that_was_all_reached_has_no_warning():
    assert warnings_of(one_step, modules="0,1", ops="addmm,tanh", steps=0) == []


def test_a_rank_that_no_process_had_is_listed():
    processes = [Coverage(rank=0), Coverage(rank=1)]
    assert not list(missing_ranks(processes, Options(overflow=1, ranks=[(0, 1)])))
    (warning,) = missing_ranks(processes, Options(overflow=1, ranks=[(0, 0), (8, 8)]))
    assert "rank 8" in warning.message


def test_the_inside_of_a_higher_order_operator_is_listed():
    found = warnings_of(lambda: torch.ops.higher_order.cond(torch.ones(()) > 0, torch.sin, torch.cos, (torch.ones(2),)))
    assert "not watched: the operations inside cond" in [finding.message for finding in found]


def compiled_in_place():
    model = nn.Linear(2, 2)
    model.compile(backend="eager")
    return model


@pytest.mark.filterwarnings("ignore:Using `torch.compile")
@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.compile(nn.Linear(2, 2), backend="eager"),
        lambda: torch.compile(lambda x: x.sin(), backend="eager", fullgraph=True),
        compiled_in_place,
    ],
)
def test_switching_torch_compile_off_is_said(make):
    compiled = make()
    (warning,) = warnings_of(lambda: compiled(torch.ones(2)))
    assert warning.code == "compile-off"
    assert "--compiled" in warning.fix


def test_code_that_was_not_to_be_compiled_gives_no_warning():
    assert warnings_of(lambda: torch.compiler.disable(one_step)()) == []


def unpool():
    return nn.functional.max_unpool1d(torch.ones(1, 1, 1), torch.tensor([[[1]]]), 2)  # planted: unpool


def test_a_kernel_with_no_deterministic_form_runs_and_is_named_once():
    results = []
    (warning,) = warnings_of(lambda: results.extend([unpool(), unpool()]), seed=0)
    assert (warning.code, warning.source) == ("not-deterministic", planted_line("unpool", __file__))
    assert "unpool" in warning.op
    assert [result.tolist() for result in results] == [[[[0, 1]]]] * 2


def test_such_a_kernel_is_named_outside_the_scope_too():
    assert [finding.code for finding in warnings_of(lambda: unpool().exp(), seed=0, ops="exp")] == ["not-deterministic"]


def test_attention_is_asked_strictly_for_a_deterministic_backward_pass():
    class Kernels(TorchDispatchMode):
        """CUDA's attention kernels keep their atomics unless these two flags say otherwise."""

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if "attention" in str(func):
                flags.append(
                    (
                        torch.are_deterministic_algorithms_enabled(),
                        torch.is_deterministic_algorithms_warn_only_enabled(),
                    )
                )
            return func(*args, **(kwargs or {}))

    flags, x = [], torch.randn(1, 1, 4, 8, requires_grad=True)
    with Kernels(), Recorder(overflow=True, seed=0):
        unpool()
        nn.functional.scaled_dot_product_attention(x, x, x).sum().backward()
    assert flags == [(True, False)] * 2


@pytest.mark.parametrize(
    ("undo", "words"),
    [
        (lambda: torch.use_deterministic_algorithms(False), "(False)"),
        (lambda: torch.use_deterministic_algorithms(True, warn_only=True), "warn_only"),
        (lambda: setattr(torch.backends.cudnn, "benchmark", True), "benchmark"),
    ],
)
def test_a_script_that_undoes_the_request_is_told(undo, words):
    (warning,) = warnings_of(lambda: (undo(), one_step()), seed=0)
    assert warning.code == "not-deterministic"
    assert words in warning.message
    assert not torch.backends.cudnn.benchmark
