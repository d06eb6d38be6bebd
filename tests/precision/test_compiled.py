"""Compiled against eager. These back ends rewrite the graph as a faulty compiler would; Inductor is in tests/heavy."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from pytest_accelsmoke.errors import InputError
from pytest_accelsmoke.precision import Recorder
from tests.precision.support import planted_line, run_command, write_script


class Block(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.linear, self.norm, self.activation = nn.Linear(8, 8), nn.BatchNorm1d(8), activation

    def forward(self, x):
        return x + self.activation(self.norm(self.linear(x)))  # planted: block


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Block(nn.ReLU(inplace=True)), Block(nn.SiLU()), Block(nn.Dropout())])

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x


def replacing(wrong, target=functional.silu):
    def backend(graph, inputs):
        for node in graph.graph.nodes:
            if node.target is target:
                node.target = lambda x, *args, **kwargs: wrong(x)
        graph.recompile()
        return graph.forward

    return backend


def nan_forward(x):
    return functional.silu(x) + 0 * x.log()


def nan_backward(x):
    return functional.silu(x) + (x * 0).sqrt()


def train(model, steps=2, autocast=False):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        with torch.autocast("cpu", enabled=autocast):
            loss = model(torch.randn(16, 8)).square().mean()
        loss.backward()
        optimizer.step()
    return model


def findings(work, **options):
    with Recorder(compiled=True, seed=0, **options) as recorder:
        work()
    return recorder.findings


@pytest.mark.parametrize(
    ("wrong", "phase", "words"),
    [
        (nan_forward, "forward", "NaN when compiled and 0 when eager"),
        (lambda x: functional.silu(x) * 1.01, "forward", "relative error 0.01"),
        (nan_backward, "backward", "NaN when compiled and 0 when eager"),
        (lambda x: functional.silu(x) + 0.1 * (x - x.detach()), "backward", "relative error"),
    ],
)
def test_the_first_module_whose_results_part_is_named(wrong, phase, words):
    (finding,) = findings(lambda: train(torch.compile(Net(), backend=replacing(wrong))))
    assert (finding.code, finding.severity, finding.phase) == ("compiled-differs", "fail", phase)
    assert (finding.op, finding.module) == ("silu", "Net.blocks.1.activation")
    assert (finding.source, finding.step) == (planted_line("block", __file__), 0)
    assert words in finding.message


def test_a_block_that_is_compiled_alone_has_its_path_in_the_model():
    model = Net()
    model.blocks[1].compile(backend=replacing(nan_forward))
    assert [finding.module for finding in findings(lambda: train(model))] == ["Net.blocks.1.activation"]


def test_a_compiled_function_names_its_model():
    model = nn.Sequential(nn.Linear(8, 8), nn.SiLU())
    compiled = torch.compile(lambda x: model(x).sum(), backend=replacing(nan_forward))
    assert [finding.module for finding in findings(lambda: compiled(torch.randn(4, 8)))] == ["Sequential.1"]


def test_a_fault_that_needs_the_whole_graph_is_still_reported():
    def backend(graph, inputs):
        return lambda *args: [result * 2 if len(graph(*args)) == 1 else result for result in graph(*args)]

    (finding,) = findings(lambda: torch.compile(Net().eval(), backend=backend)(torch.randn(4, 8)))
    assert (finding.severity, finding.op, finding.module) == ("fail", "the compiled graph", "Net")


def test_a_wrong_write_to_an_input_is_found():
    def update(weight):
        weight.copy_(functional.silu(weight))

    (finding,) = findings(lambda: torch.compile(update, backend=replacing(torch.sin))(torch.ones(4)))
    assert finding.op == "silu"


def test_healthy_code_passes_and_trains_to_the_same_bits():
    def run():
        torch.manual_seed(0)
        return train(torch.compile(Net(), backend="aot_eager"), autocast=True).state_dict().values()

    checked = []
    assert findings(lambda: checked.extend(run())) == []
    assert all(map(torch.equal, checked, run()))


def test_rounding_that_the_model_magnifies_is_no_alarm():
    def cancels(x):
        y = functional.silu(x)
        return y.square().mean(0) - y.mean(0).square(), torch.empty(64)

    other_rounding = replacing(lambda x: functional.silu(x) * (1 + 1.2e-7))
    x = torch.randn(64, 64) + 100
    assert not torch.allclose(cancels(x)[0], cancels(x * (1 + 1.2e-7))[0], rtol=4e-4)
    assert findings(lambda: torch.compile(cancels, backend=other_rounding)(x)) == []


def test_activation_checkpointing_around_compiled_code_still_works():
    block = torch.compile(Block(nn.SiLU()), backend="eager")
    x = torch.randn(4, 8, requires_grad=True)
    assert findings(lambda: checkpoint(block, x * 2, use_reentrant=False).sum().backward()) == []
    assert x.grad.any()


@pytest.mark.parametrize(
    ("function", "backend", "words"),
    [
        (functional.dropout, replacing(lambda x: x * torch.rand(x.shape), functional.dropout), "random numbers"),
        (torch.log, "eager", "NaN without the compiler too"),
    ],
)
def test_what_cannot_be_compared_is_listed(function, backend, words):
    (finding,) = findings(lambda: torch.compile(lambda x: function(x), backend=backend)(torch.randn(64)))
    assert (finding.code, finding.severity) == ("not-compared", "warn")
    assert words in finding.message


def test_steps_can_be_chosen():
    model = torch.compile(nn.Sequential(nn.Linear(8, 8), nn.SiLU()), backend=replacing(torch.sin))
    assert [finding.step for finding in findings(lambda: train(model, 3), steps=2)] == [2]


def test_a_run_without_compiled_code_is_refused():
    with pytest.raises(InputError, match="no compiled code ran"):
        findings(lambda: train(Net()))


@pytest.mark.parametrize("options", [{"overflow": True}, {"modules": "blocks"}])
def test_options_that_need_eager_execution_are_refused(options):
    with pytest.raises(InputError, match="--compiled"):
        Recorder(compiled=True, **options)


def test_the_command_stops_the_script_and_exits_1(tmp_path):
    source = """
        import torch

        def backend(graph, inputs):
            for node in graph.graph.find_nodes(op="call_function", target=torch.tanh):
                node.target = torch.log
            graph.recompile()
            return graph

        torch.compile(lambda x: torch.tanh(x - 2).sum(), backend=backend)(torch.ones(4))
        print("went on")
    """
    result = run_command("--compiled", write_script(tmp_path, source))
    assert (result.returncode, [finding["op"] for finding in result.report["findings"]]) == (1, ["tanh"]), result.stderr
    assert "went on" not in result.stderr
