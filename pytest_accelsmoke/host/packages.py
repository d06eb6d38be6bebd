"""Whether torch, the vendor's packages and the driver are there and fit each other."""

import os

from pytest_accelsmoke.backends.ascend import packages as ascend_packages
from pytest_accelsmoke.backends.nvidia import builds
from pytest_accelsmoke.backends.nvidia.builds import inspect_architecture
from pytest_accelsmoke.backends.tpu import packages
from pytest_accelsmoke.host.installed import installed_version, package_folder, pip_command, torch_build
from pytest_accelsmoke.host.survey import Survey
from pytest_accelsmoke.results import Finding

__all__ = ["inspect_architecture", "inspect_packages", "installed_version"]


def inspect_packages(kind: str) -> Survey:
    survey = Survey()
    build = torch_build()
    if build is None:
        if package_folder("torch"):
            survey.not_checked.append("package versions: torch has no readable version.py")
        else:
            survey.report(_torch_missing(kind))
        return survey

    survey.stack["torch"] = build.version
    if kind == "cuda":
        survey.include(builds.inspect_build(build, os.environ))
    elif kind in ("tpu", "xla"):
        survey.include(packages.inspect_stack(kind, build, os.environ))
    # For every kind, since `import torch` loads torch_npu wherever it is installed.
    return survey.include(ascend_packages.inspect_stack(kind, build, os.environ))


def _torch_missing(kind: str) -> Finding:
    if kind == "cuda":
        command = builds.install_command()
    elif kind in ("tpu", "xla"):
        command = packages.install_command(kind)
    elif kind == "npu":
        command = ascend_packages.install_command()
    else:
        command = pip_command("install", "torch")
    message = "torch is not installed: this interpreter has no torch package"
    return Finding("torch-missing", "fail", "environment", message, command, "configure")
