"""Runs the Ascend driver's tools. Only their queries are used, which change nothing and open no device."""

import os
import shutil
import subprocess

from pytest_accelsmoke.host import system
from pytest_accelsmoke.text import decode

_FOLDERS = ("/usr/local/sbin", "/usr/local/bin", "/usr/local/Ascend/driver/tools")


class ToolError(Exception):
    pass


def run_tool(name: str, *arguments: str, seconds: float | None = None) -> str:
    """Return what a tool prints, whatever its exit status. Raises TimeoutExpired after `seconds`."""
    folders = [os.environ.get("PATH", ""), *(str(system.locate(folder)) for folder in _FOLDERS)]
    program = shutil.which(name, path=os.pathsep.join(filter(None, folders)))
    if program is None:
        raise ToolError(f"{name} is not installed")
    try:
        command = [program, *arguments]
        result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=seconds, check=False)
    except OSError as error:
        raise ToolError(f"{name} does not start ({error.strerror})") from None
    return decode(result.stdout) + decode(result.stderr)
