"""Where AMD GPUs go missing. ROCm builds of torch call them "cuda", but none of NVIDIA's rules hold for them."""

from collections.abc import Mapping

from pytest_accelsmoke.backends import missing
from pytest_accelsmoke.backends.amd.bus import amd_gpus
from pytest_accelsmoke.host import system
from pytest_accelsmoke.host.survey import Survey
from pytest_accelsmoke.results import Finding
from pytest_accelsmoke.text import one_line

_NOUN = "AMD GPU"
_COMPUTE_NODE = "/dev/kfd"
_VISIBILITY_VARIABLES = ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")


def inspect_layers(environ: Mapping[str, str], torch_count: int | None) -> Survey:
    """A card can be split into several devices, so only having none at all is judged."""
    gpus = amd_gpus()
    survey = Survey(metrics={"bus_devices": len(gpus)})
    if passed := [gpu for gpu in gpus if gpu.passed_through]:
        survey.report(missing.passed_through(_NOUN, passed, len(gpus)))
    if system.can_open(_COMPUTE_NODE) or system.exists("/dev/dxg"):
        if torch_count == 0:
            survey.report(_hidden(environ) or missing.torch_sees_fewer(_NOUN, len(gpus) or 1, torch_count))
    elif system.exists(_COMPUTE_NODE):
        survey.report(missing.all_denied(_NOUN, [_COMPUTE_NODE], "sudo usermod -aG render,video $USER"))
    elif not gpus:
        survey.report(missing.no_accelerator("cuda", _NOUN))
    elif any(gpu.driver == "amdgpu" for gpu in gpus) and system.in_container():
        survey.report(missing.none_given(_NOUN, len(gpus), "Start it with --device /dev/kfd --device /dev/dri."))
    else:
        survey.report(missing.no_driver(_NOUN, len(gpus), "sudo modprobe amdgpu"))
    return survey


def _hidden(environ: Mapping[str, str]) -> Finding | None:
    names = [name for name in _VISIBILITY_VARIABLES if name in environ]
    if not names:
        return None
    settings = one_line(" ".join(f"{name}={environ[name]}" for name in names), 160)
    message = f"{names[0]} hides every device: torch counts 0 with {settings}"
    return Finding("devices-hidden", "fail", "environment", message, f"unset {' '.join(names)}", "configure")
