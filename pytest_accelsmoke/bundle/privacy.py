"""Keeps secrets out of a bundle."""

import re
from collections.abc import Iterable, Mapping

# Whole names, never prefixes: a site may well call its own token NCCL_SOMETHING.
SHAREABLE_VARIABLES = frozenset(
    """
    CUDA_VISIBLE_DEVICES CUDA_DEVICE_ORDER CUDA_MODULE_LOADING CUDA_LAUNCH_BLOCKING CUBLAS_WORKSPACE_CONFIG
    NVIDIA_VISIBLE_DEVICES NVIDIA_DRIVER_CAPABILITIES NVIDIA_TF32_OVERRIDE
    NCCL_DEBUG NCCL_ALGO NCCL_PROTO NCCL_IB_DISABLE NCCL_IB_HCA NCCL_P2P_DISABLE NCCL_P2P_LEVEL NCCL_SHM_DISABLE
    NCCL_NVLS_ENABLE NCCL_SOCKET_IFNAME NCCL_NET_GDR_LEVEL
    HIP_VISIBLE_DEVICES ROCR_VISIBLE_DEVICES HSA_OVERRIDE_GFX_VERSION HSA_ENABLE_SDMA HIP_LAUNCH_BLOCKING
    PJRT_DEVICE TPU_ACCELERATOR_TYPE TPU_VISIBLE_CHIPS TPU_PROCESS_BOUNDS TPU_CHIPS_PER_PROCESS_BOUNDS
    ASCEND_RT_VISIBLE_DEVICES ASCEND_VISIBLE_DEVICES ASCEND_LAUNCH_BLOCKING HCCL_SOCKET_IFNAME
    PYTORCH_ALLOC_CONF PYTORCH_CUDA_ALLOC_CONF PYTORCH_NPU_ALLOC_CONF TORCH_ALLOW_TF32_CUBLAS_OVERRIDE OMP_NUM_THREADS
    """.split()  # noqa: SIM905
)
REMOVED = "[removed]"

_SECRET_WORDS = (
    r"(?:TOKEN|SECRET|PASSW(?:OR)?D|CREDENTIALS?|(?<![A-Z])(?:API|ACCESS)?KEY|(?<![A-Z])(?:AUTH|JWT|PASS))(?![A-Z])"
)
_SECRET_NAME = re.compile(_SECRET_WORDS, re.IGNORECASE)
_ASSIGNMENT = re.compile(rf"({_SECRET_WORDS}\w{{0,40}}=)[^\s,;]+", re.IGNORECASE)
_PASSWORD_IN_URL = re.compile(r"(?<=://)[^/\s@]{1,2000}(?=@)")
# A shorter value would also match ordinary text.
_SHORTEST_SECRET = 8


def shareable(variables: Mapping[str, str | None]) -> dict[str, str | None]:
    return {name: variables[name] for name in sorted(SHAREABLE_VARIABLES.intersection(variables))}


class Redactor:
    """Removes secrets that found their way into a message or a command's output."""

    def __init__(self, environments: Iterable[Mapping[str, object]]) -> None:
        values = {
            value
            for variables in environments
            for name, value in variables.items()
            if _SECRET_NAME.search(name) and isinstance(value, str) and len(value) >= _SHORTEST_SECRET
        }
        self._secrets = sorted(values, key=len, reverse=True)

    def text(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, REMOVED)
        return _PASSWORD_IN_URL.sub(REMOVED, _ASSIGNMENT.sub(rf"\1{REMOVED}", text))

    def data(self, value: object) -> object:
        """Return JSON data with each of its texts redacted."""
        if isinstance(value, dict):
            return {name: self.data(each) for name, each in value.items()}
        if isinstance(value, list):
            return [self.data(each) for each in value]
        return self.text(value) if isinstance(value, str) else value
