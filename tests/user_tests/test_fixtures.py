import json

import pytest

from tests.simulators.machine import Machine


@pytest.fixture(autouse=True)
def machine_without_accelerator(with_plugin, monkeypatch, tmp_path):
    monkeypatch.setenv("ACCELSMOKE_HOST_ROOT", Machine(tmp_path / "machine").variables()["ACCELSMOKE_HOST_ROOT"])


def test_fixtures_and_marker_fall_back_to_the_cpu(pytester):
    pytester.makepyfile(
        """
        import pytest, torch

        def test_each(accel_device, accel):
            assert isinstance(accel_device, torch.device) and accel_device in accel.devices
            assert accel.kind == "cpu" and torch.bfloat16 in accel.dtypes
            accel.synchronize()

        def test_tolerance_follows_the_dtype(accel):
            exact = torch.randn(64, 64, dtype=torch.float64)
            accel.assert_close(exact.bfloat16(), exact)
            accel.assert_close(torch.tensor([0.1, float("inf")]), [0.1, float("inf")])
            accel.assert_close(exact.float() * 1.01, exact, tolerance=0.02)
            rounded, integers = exact.bfloat16().float(), torch.arange(3)
            for wrong, right in [(rounded, exact), (exact * torch.nan, exact), (integers, [0, 1, 3])]:
                with pytest.raises(AssertionError, match="the result"):
                    accel.assert_close(wrong, right)

        def test_lists_and_dicts(accel):
            ones = torch.ones(3)
            accel.assert_close({"a": [ones, (ones[:2], None)], "b": 1}, {"b": 1, "a": [ones, ([1.0, 1.0], None)]})
            for wrong, message in [
                ({"a": [ones, ones * 2]}, r"result\\['a'\\]\\[1\\] is wrong"),
                ({"a": [ones]}, "has the length 1, expected 2"),
                ({"b": [ones, ones]}, "has the keys"),
                ([ones, ones], "has the keys None"),
            ]:
                with pytest.raises(AssertionError, match=message):
                    accel.assert_close(wrong, {"a": [ones, ones]})

        @pytest.mark.accel("tpu", "NPU", min_devices=2)
        def test_elsewhere(accel_device):
            assert False

        @pytest.mark.accel(min_devices=3)
        def test_too_few():
            assert False

        @pytest.mark.accel("cpu", min_devices=2)
        def test_here():
            pass

        @pytest.mark.accel("gpu")
        def test_misspelt():
            pass
        """
    )
    result = pytester.runpytest_subprocess("-v", "-rsE", "--strict-markers")
    result.assert_outcomes(passed=5, skipped=2, errors=1)
    result.stdout.fnmatch_lines(["*test_each[[]cpu:0[]] PASSED*", "*test_each[[]cpu:1[]] PASSED*"])
    result.stdout.fnmatch_lines(["*needs tpu or npu, and this run is on cpu", "*needs 3 devices, and there are 2"])
    result.stdout.fnmatch_lines(["*unknown kind 'gpu'; choose from cpu*"])
    result.stdout.no_fnmatch_line("accelsmoke:*")


def test_ranks_run_nested_functions_and_name_the_rank_that_fails(pytester):
    pytester.makepyfile(
        """
        import os, torch, torch.distributed as dist

        def total(rank, offset, device):
            value = torch.tensor([rank + offset], device=device)
            dist.all_reduce(value)
            return value

        def test_results(accel_ranks):
            assert [value.item() for value in accel_ranks(total, 10)] == [21, 21]
            scale = 3
            assert accel_ranks(lambda world_size: scale * world_size + dist.get_rank()) == [6, 7]

        def test_assertion(accel_ranks):
            def check(rank):
                assert rank * 7 == 0
                dist.barrier()
            accel_ranks(check)

        def test_crash(accel_ranks):
            accel_ranks(lambda rank: os.abort() if rank == 0 else dist.barrier())
        """
    )
    result = pytester.runpytest_subprocess("--import-mode=importlib")
    result.assert_outcomes(passed=1, failed=2)
    result.stdout.fnmatch_lines(
        ["rank 1 (cpu:1) failed: AssertionError: assert (1 * 7) == 0", "rank 0 (cpu:0) crashed*SIGABRT*"]
    )


def test_under_xdist_a_device_has_one_user_and_the_run_one_verdict(pytester):
    path = pytester.makepyfile(
        """
        import os, time, pytest

        @pytest.mark.parametrize("turn", range(6))
        def test_alone(accel_device, turn):
            os.mkdir("in-use")
            time.sleep(0.1)
            os.rmdir("in-use")
        """
    )
    result = pytester.runpytest_subprocess("--accel=cpu", "--accel-devices=0", "-n", "2", path)
    result.assert_outcomes(passed=6)
    (line,) = [line for line in result.outlines if line.startswith("accelsmoke: ")]
    assert "READY" in line
    assert "cpu 1/1 devices  user tests" in line


def test_failed_test_is_not_ready_with_unknown_blame(pytester):
    path = pytester.makepyfile("def test_it(accel_device): assert accel_device.index == 0")
    result = pytester.runpytest_subprocess("--accel=cpu", "--accel-json=record.json", path)
    assert result.ret == 1
    result.stdout.fnmatch_lines(["accelsmoke: NOT READY  cpu:1 test_it failed (unknown) *cpu 1/2 devices  user tests*"])
    assert json.loads((pytester.path / "record.json").read_text())["verdict"] == "not_ready"


def test_tests_that_use_no_device_are_inconclusive(pytester):
    result = pytester.runpytest_subprocess("--accel=cpu", pytester.makepyfile("def test_it(accel): assert accel.kind"))
    assert result.ret == 5
    result.stdout.fnmatch_lines(["accelsmoke: INCONCLUSIVE *user tests*"])


@pytest.mark.parametrize("typed", [True, False])
def test_kind_that_was_named_and_is_absent_fails_instead_of_skipping(pytester, typed):
    path = pytester.makepyfile("import pytest\n@pytest.mark.accel('tpu')\ndef test_it(): pass")
    result = pytester.runpytest_subprocess("--accel=tpu" if typed else "-oaccel=tpu", path)
    assert result.ret == 1
    result.stdout.fnmatch_lines(["*tpu cannot be used: no TPU chip found*"])
    assert any(line.startswith("accelsmoke: NOT READY") for line in result.outlines) == typed
