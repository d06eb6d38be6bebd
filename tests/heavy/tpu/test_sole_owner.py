"""A back end from outside that is laid out as torch_xla's was in release 0.1.0: one owner, and then a launcher."""

from tests.running import run_check

BACKEND = """
import multiprocessing
from pytest_accelsmoke.backends.cpu import CpuBackend

class AcmeBackend(CpuBackend):
    sole_owner = groups_need_all_devices = True

    def launch_ranks(self, run_rank):
        ranks = [multiprocessing.get_context("fork").Process(target=run_rank, args=(index,)) for index in range(2)]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join()
"""


def test_owner_checks_each_device_and_pair_and_the_launcher_starts_the_ranks(tmp_path):
    (tmp_path / "acme.py").write_text(BACKEND)
    metadata = tmp_path / "acme-1.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: acme\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text("[accelsmoke.backends]\nacme = acme:AcmeBackend\n")
    options = ("--accel=acme", "--accel-level=quick", "-k", "matmul-fp32 or model-parallel or collectives")

    healthy = run_check(tmp_path, *options, python_path=[tmp_path])
    assert healthy.ids("passed", "cpu:1") == {"matmul-fp32", "model-parallel", "collectives"}, healthy

    crashing = run_check(tmp_path, *options, "--accel-inject=crash@cpu:0", python_path=[tmp_path])
    assert crashing.blamed() == {("crash", "cpu:0", "system")}, crashing
