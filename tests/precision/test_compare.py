import csv
import json
import shutil
import subprocess
import sys
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from pytest_accelsmoke.cli.main import main
from pytest_accelsmoke.precision import step
from pytest_accelsmoke.precision.compare.comparison import compare
from tests.precision.faults import WrongKernel
from tests.precision.resnet import small_resnet, train
from tests.precision.support import compare_command, planted_line, record
from tests.running import environment

aten = torch.ops.aten


def record_resnet(dump, kernel=None, fault=None, autocast=None, threads=1, **options):
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        with kernel or nullcontext():
            return record(dump, lambda: train(small_resnet(fault), 2, autocast=autocast), **options)
    finally:
        torch.set_num_threads(before)


def failures(first, second):
    return [finding for finding in compare(first, second).findings if finding.severity == "fail"]


def dumps(tmp_path, first, second, **options):
    return record(tmp_path / "a", first, seed=0, **options), record(tmp_path / "b", second, seed=0, **options)


@pytest.fixture(scope="module")
def healthy(tmp_path_factory):
    return record_resnet(tmp_path_factory.mktemp("healthy"))


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    return record_resnet(tmp_path_factory.mktemp("faulty"), WrongKernel(aten.native_batch_norm.default, 7), threads=2)


def test_a_scale_error_of_one_percent_is_named_from_summaries(healthy, faulty, capsys):
    status, report = compare_command(capsys, healthy, faulty)
    (finding,) = report["findings"]
    assert (status, report["verdict"]) == (1, "different")
    assert (finding["op"], finding["module"]) == ("aten.native_batch_norm.default", "ResNet.layer2.0.bn2")
    assert report["counts"]["differs"] == 1
    assert report["counts"]["inherited"] > 100


@pytest.mark.parametrize("autocast", [torch.float16, torch.bfloat16])
def test_it_is_named_in_sixteen_bits_too(tmp_path, autocast):
    first = record_resnet(tmp_path / "a", autocast=autocast)
    second = record_resnet(tmp_path / "b", WrongKernel(aten.convolution.default, 7), autocast=autocast, threads=2)
    assert failures(first, second)[0].module == "ResNet.layer2.0.conv2"


def test_it_is_named_in_the_backward_pass_of_a_later_step(healthy, tmp_path):
    record_resnet(tmp_path, WrongKernel(aten.convolution_backward.default, 21), threads=2)
    (finding,) = failures(healthy, tmp_path)
    assert (finding.step, finding.phase, finding.module) == (1, "backward", "ResNet.layer4.1.conv2")


@pytest.mark.parametrize("operator", [aten.rsqrt.default, aten.div.Tensor])
def test_it_is_named_in_an_unstable_operation_after_the_runs_have_drifted(tmp_path, operator):
    def work():
        x = torch.randn(40, 40) @ torch.randn(40, 40)
        x / (x.square() + 9).rsqrt()

    first = record(tmp_path / "a", work, seed=0)
    with WrongKernel(aten.mm.default, 1, lambda result: result.mul_(1 + 5e-6)), WrongKernel(operator, 1):
        second = record(tmp_path / "b", work, seed=0)
    assert [finding.op for finding in failures(first, second)] == [str(operator)]


def test_an_operation_that_only_one_run_has_is_named(healthy, tmp_path):
    record_resnet(tmp_path, fault="scale")
    assert failures(healthy, tmp_path)[0].source == failures(tmp_path, healthy)[0].source == planted_line("scale")


def test_other_thread_counts_pass_and_say_what_summaries_cannot_show(healthy, tmp_path, capsys):
    status, report = compare_command(capsys, healthy, record_resnet(tmp_path, threads=2))
    assert (status, report["verdict"]) == (0, "pass")
    assert "summaries-only" in [finding["code"] for finding in report["findings"]]


def test_values_give_cosine_and_largest_errors(tmp_path, capsys):
    first, second = dumps(tmp_path, lambda: torch.arange(4.0) * 1, lambda: torch.arange(4.0) * 100, tensors=True)
    status, report = compare_command(capsys, first, second)
    row = report["operations"][-1]
    assert (status, row["verdict"], row["dtype"]) == (1, "differs", "float32")
    assert [row["cosine"], row["max_abs_error"], row["max_rel_error"]] == pytest.approx([1, 297, 99])
    assert "scalar arguments are 1 against 100" in report["findings"][0]["message"]


@pytest.mark.parametrize("tensors", [False, True])
def test_only_values_show_elements_that_changed_places(tmp_path, tensors):
    first = record(tmp_path / "a", lambda: torch.arange(9.0).exp(), tensors=tensors)
    with WrongKernel(aten.exp.default, 1, lambda result: result.copy_(result.flip(0))):
        second = record(tmp_path / "b", lambda: torch.arange(9.0).exp(), tensors=tensors)
    assert len(failures(first, second)) == tensors


def test_nan_on_one_side_never_passes(tmp_path, capsys):
    first = record(tmp_path / "a", lambda: torch.zeros(10**5).exp())
    with WrongKernel(aten.exp.default, 1, lambda result: result[3].fill_(torch.nan)):
        second = record(tmp_path / "b", lambda: torch.zeros(10**5).exp())
    status, report = compare_command(capsys, first, second)
    assert (status, report["operations"][-1]["error"]) == (1, "inf")


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.memory, self.out = nn.Linear(32, 96), nn.LSTM(32, 32), nn.Linear(32, 32)

    def forward(self, x):
        q, k, v = self.qkv(self.memory(x)[0])[:, None].chunk(3, -1)
        return self.out(nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True))


def train_attention(*, fused):
    model = Attention()
    optimizer = torch.optim.AdamW(model.parameters(), foreach=fused)
    torch.backends.mkldnn.enabled = fused
    try:
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION if fused else SDPBackend.MATH):
            for _ in range(2):
                optimizer.zero_grad()
                model(torch.randn(4, 8, 32)).square().mean().backward()
                optimizer.step()
    finally:
        torch.backends.mkldnn.enabled = True


@pytest.mark.parametrize("tensors", [False, True])
def test_back_ends_that_decompose_differently_line_up(tmp_path, tensors):
    runs = (lambda: train_attention(fused=True)), (lambda: train_attention(fused=False))
    first, second = dumps(tmp_path, *runs, tensors=tensors)
    comparison = compare(first, second)
    assert not comparison.differs
    assert min(comparison.counts["unmatched"], comparison.counts["pass"]) > 100

    with WrongKernel(aten._scaled_dot_product_flash_attention_for_cpu.default, 1):
        wrong = record(tmp_path / "wrong", runs[0], seed=0, tensors=tensors)
    assert failures(wrong, second)[0].op == "aten._scaled_dot_product_flash_attention_for_cpu.default"


@pytest.mark.parametrize("factor", [1, 1.01])
def test_a_last_result_reached_by_other_operations_is_compared(tmp_path, factor):
    class Split(nn.Linear):
        def forward(self, x):
            return (x @ self.weight.t() + self.bias) * factor

    runs = dumps(tmp_path, lambda: nn.Linear(8, 8)(torch.randn(8, 8)), lambda: Split(8, 8)(torch.randn(8, 8)))
    assert len(failures(*runs)) == (factor != 1)


def test_gradients_that_a_loss_scaler_throws_away_are_not_judged(tmp_path):
    def work():
        model, scaler = nn.Linear(9, 9), torch.amp.GradScaler("cpu", init_scale=2.0**30)
        with torch.autocast("cpu", dtype=torch.float16):
            scaler.scale(model(torch.ones(2, 9)).float().sum()).backward()
        scaler.step(torch.optim.SGD(model.parameters()))

    first = record(tmp_path / "a", work, seed=0)
    with WrongKernel(aten.mm.default, 1, lambda result: result[0].fill_(torch.nan)):
        assert failures(first, record(tmp_path / "b", work, seed=0)) == []


def test_other_data_and_other_random_numbers_are_told_apart_from_a_fault(tmp_path):
    ones, twos = torch.ones(9), torch.full((9,), 2.0)
    assert [finding.code for finding in failures(*dumps(tmp_path, ones.exp, twos.exp))] == ["inputs-differ"]
    runs = (record(tmp_path / str(seed), lambda: nn.Linear(9, 9)(ones), seed=seed) for seed in (1, 2))
    assert [finding.code for finding in failures(*runs)] == ["random-differs"]


def test_dumps_with_nothing_in_common_are_an_error(healthy, tmp_path, capsys):
    others = (
        record(tmp_path / "model", lambda: train_attention(fused=True)),
        record(tmp_path / "step", lambda: train(small_resnet(), 3), steps=2),
    )
    for other in others:
        status, message = compare_command(capsys, healthy, other)
        assert status == 4
        assert "nothing in common" in message


def test_a_dump_that_was_cut_off_is_compared_up_to_there(healthy, tmp_path, capsys):
    file = shutil.copytree(healthy, tmp_path / "cut") / "rank0/operations.jsonl"
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 3])
    status, report = compare_command(capsys, healthy, tmp_path / "cut")
    assert status == 0
    assert {"incomplete-dump", "not-compared"} <= {finding["code"] for finding in report["findings"]}


def test_text_csv_and_page(healthy, faulty, tmp_path, capsys):
    files = ["--csv", str(tmp_path / "t.csv"), "--html", str(tmp_path / "p.html")]
    assert main(["precision", "compare", str(healthy), str(faulty), *files]) == 1
    assert capsys.readouterr().out.startswith("accelsmoke precision: DIFFERENT  1 differs")
    rows = list(csv.DictReader((tmp_path / "t.csv").read_text().splitlines()))
    assert [row["module"] for row in rows if row["verdict"] == "differs"] == ["ResNet.layer2.0.bn2"]
    page = (tmp_path / "p.html").read_text()
    assert page.count('<circle class="differs"') == 1
    assert page.count('<circle class="pass"') > 100


def test_names_stay_text(tmp_path, capsys):
    module = type("=<script>\x1b[2J", (nn.ReLU,), {})()
    ones, twos = torch.ones(9), torch.full((9,), 2.0)
    first, second = dumps(tmp_path, lambda: module(ones), lambda: module(twos))
    main(["precision", "compare", str(first), str(second), f"--csv={tmp_path}/t.csv", f"--html={tmp_path}/p.html"])
    assert "\x1b" not in capsys.readouterr().out
    assert "<script>" not in (tmp_path / "p.html").read_text()
    assert ",'=<script>," in (tmp_path / "t.csv").read_text()


def test_compare_needs_no_torch(tmp_path):
    dump = record(tmp_path, lambda: torch.ones(3), tensors=True)
    code = "import sys; sys.modules['torch'] = None; from pytest_accelsmoke.cli.main import main; sys.exit(main())"
    command = [sys.executable, "-c", code, "precision", "compare", "--json", dump, dump]
    result = subprocess.run(command, env=environment(), capture_output=True, check=True)
    assert json.loads(result.stdout)["operations"][0]["cosine"] == 1


def test_dumps_of_different_scopes_do_not_pass_without_a_warning(healthy, tmp_path):
    warning, *_ = compare(healthy, record_resnet(tmp_path / "part", modules="layer1")).findings
    assert (warning.code, warning.severity) == ("not-compared", "warn")
    assert "different scopes" in warning.message


def stack(layers=4):
    return nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(layers)))


def wide_initialisation(batch):
    model = stack()
    for parameter in model.parameters():
        nn.init.trunc_normal_(parameter)
    model(torch.randn(batch, 8))


def first_layers(count):
    model = stack(6)
    model[:count](torch.randn(4, 8))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (lambda: stack()(torch.randn(4, 8)).sum(), lambda: stack()(torch.randn(6, 8)).sum()),
        (lambda: wide_initialisation(4), lambda: wide_initialisation(6)),
        (lambda: stack()(torch.randn(4, 8)), stack),
        (lambda: first_layers(6), lambda: first_layers(1)),
        (lambda: stack()(torch.randn(4, 8)), lambda: nn.Sequential(nn.Sequential(stack()))(torch.randn(4, 8))),
        (lambda: stack()(torch.full((4, 8), torch.nan)),) * 2,
        (lambda: stack().to("meta")(torch.ones(4, 8, device="meta")),) * 2,
    ],
    ids=["batch", "batch after much set-up", "never ran", "stopped early", "other paths", "all NaN", "no values"],
)
def test_dumps_that_match_little_do_not_pass(tmp_path, capsys, first, second):
    runs = dumps(tmp_path, first, second)
    for pair in (runs, runs[::-1]):
        status, message = compare_command(capsys, *pair)
        assert status == 4
        assert "too little could be compared" in message or "nothing in common" in message


def test_results_that_reach_no_comparison_are_listed(tmp_path):
    warning = compare(*dumps(tmp_path, lambda: first_layers(6), lambda: first_layers(5))).findings[0]
    assert (warning.code, warning.severity) == ("not-compared", "warn")
    assert "2 operations in one dump only" in warning.message
    assert "Sequential.5.0" in warning.message


def test_nan_in_both_runs_is_listed(tmp_path):
    x = torch.randn(4, 8).index_fill(0, torch.tensor(0), torch.nan)
    assert "NaN in both runs" in compare(*dumps(tmp_path, *[lambda: stack()(x)] * 2)).findings[0].message


def test_a_dump_of_compiled_code_says_that_it_ran_eagerly(tmp_path):
    x = torch.ones(3)
    warning = compare(*dumps(tmp_path, x.sin, lambda: torch.compile(torch.sin, backend="eager")(x))).findings[0]
    assert (warning.code, warning.headline) == ("compile-off", "torch.compile was switched off for dump B")


def test_few_steps_in_common_pass_only_if_the_shorter_run_was_whole(tmp_path, capsys):
    def run(name, count, **options):
        return record(tmp_path / name, lambda: [(torch.ones(3).exp(), step()) for _ in range(count)], **options)

    long, short = run("long", 10), run("short", 2)
    assert compare_command(capsys, long, short)[0] == 0
    assert "only 1 of 10 steps" in compare_command(capsys, long, run("late", 19, steps="9-18"))[1]
    file = short / "rank0/operations.jsonl"
    file.write_text(file.read_text().replace('"end"', '"script-failed"'))
    assert "only 2 of 10 steps" in compare_command(capsys, long, short)[1]


def test_two_runs_that_only_made_their_weights_do_not_pass(tmp_path, capsys):
    def dumps(name, **options):
        return [record(tmp_path / f"{name}{run}", lambda: nn.Linear(8, 8), seed=0, **options) for run in range(2)]

    status, error = compare_command(capsys, *dumps("all"))
    assert (status, "no model ran" in error) == (4, True)
    assert compare_command(capsys, *dumps("random", kinds="random"))[0] == 0
