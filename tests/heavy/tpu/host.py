"""A made-up TPU host, with either simulated runtime."""

from pathlib import Path

from tests.running import run_check
from tests.simulators.machine import Machine

TESTS = Path(__file__).parents[2]
SIMULATORS = TESTS / "simulators" / "tpu"
RUNTIMES = {"torch_xla": SIMULATORS / "xla", "torch_tpu": SIMULATORS}
FEW_CHECKS = ("-k", "health or discovery or matmul-fp32 or collectives")


class Host:
    def __init__(self, folder, runtime="torch_xla", chips=4, generation="v6e"):
        self.folder, self.runtime, self.generation = folder, runtime, generation
        self.devices = chips * (2 if generation == "7x" else 1)
        self.machine = Machine(folder / "machine").add_tpus(chips, generation)
        self.accelerator_type = "tpu7x-8" if generation == "7x" else f"{generation}-{chips}"

    @property
    def python_path(self):
        return [RUNTIMES[self.runtime], SIMULATORS / "library", TESTS / "backends" / "small_sizes"]

    def variables(self, **others):
        return {
            **self.machine.variables(),
            "SIMULATED_DEVICES": self.devices,
            "SIMULATED_CHIP": self.generation,
            "SIMULATED_MEMORY_MB": 64,
            "SIMULATED_LOCKS": self.folder,
            "TPU_SKIP_MDS_QUERY": 1,
            "TPU_ACCELERATOR_TYPE": self.accelerator_type,
            **others,
        }

    def check(self, *options, level="quick", fault=None, **variables):
        options = ("--accel=tpu", f"--accel-level={level}", "--accel-ignore=slow", *options)
        variables = self.variables(**variables)
        return run_check(self.folder, *options, fault=fault, variables=variables, python_path=self.python_path)

    def starts(self):
        """The chips on which a runtime has been started, each as often as that was."""
        starts = self.folder / "starts"
        return sorted(map(int, starts.read_text().split())) if starts.exists() else []
