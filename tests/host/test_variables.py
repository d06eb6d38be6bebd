import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_accelsmoke.host.visibility import select
from tests.host.findings import brief, only
from tests.host.looking import arithmetic_overrides, inspect_variables

KINDS = ("cuda", "tpu", "xla", "npu", "cpu", "other")
pytestmark = pytest.mark.usefixtures("site")


@pytest.mark.parametrize(
    ("kinds", "name", "value", "code"),
    [
        ("cuda", "NVIDIA_TF32_OVERRIDE", "1", "variable-arithmetic"),
        ("cuda", "CUDA_LAUNCH_BLOCKING", "1", "variable-slow"),
        ("cuda", "CUDA_FORCE_PTX_JIT", "1", "variable-slow"),
        ("cuda", "NCCL_SOCKET_IFNAME", "nosuch0", "variable-invalid"),
        ("cuda", "NCCL_SOCKET_IFNAME", "=eth", "variable-invalid"),
        ("cuda", "NCCL_SOCKET_IFNAME", "^eth,lo", "variable-invalid"),
        ("tpu xla", "XLA_USE_BF16", "1", "variable-arithmetic"),
        ("tpu xla", "XLA_DOWNCAST_BF16", "true", "variable-arithmetic"),
        ("tpu", "PJRT_DEVICE", "CPU", "variable-invalid"),
        ("tpu xla", "PJRT_DEVICE", "tpu", "variable-invalid"),
        ("tpu", "TPU_LIBRARY_PATH", "/nosuch/libtpu.so", "variable-invalid"),
        ("npu", "ASCEND_LAUNCH_BLOCKING", "1", "variable-slow"),
        ("npu", "INF_NAN_MODE_FORCE_DISABLE", "1", "variable-arithmetic"),
        ("npu", "HCCL_CONNECT_TIMEOUT", "30", "variable-invalid"),
        ("npu", "HCCL_SOCKET_IFNAME", "bond", "variable-invalid"),
        ("cpu", "DNNL_DEFAULT_FPMATH_MODE", "BF16", "variable-arithmetic"),
        ("cpu", "GLOO_SOCKET_IFNAME", "eth", "variable-invalid"),
    ],
)
def test_variable_is_named_only_for_its_own_back_ends(kinds, name, value, code):
    for kind in KINDS:
        inspection = inspect_variables(kind, {name: value})
        applies = kind in kinds.split()
        assert brief(inspection) == [f"{code} warn environment"] * applies
        assert all(name in finding.headline and name in finding.fix for finding in inspection.findings)
        assert arithmetic_overrides(kind, {name: value}) == [name] * (applies and code == "variable-arithmetic")


@pytest.mark.parametrize(
    ("kind", "environ"),
    [
        ("cuda", {"CUDA_LAUNCH_BLOCKING": "0", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": "", "CUDA_DISABLE_PTX_JIT": "1"}),
        ("cuda", {"NCCL_SOCKET_IFNAME": "ib,eth"}),
        ("cuda", {"NCCL_SOCKET_IFNAME": "^docker,lo"}),
        ("tpu", {"PJRT_DEVICE": "TPU", "XLA_USE_BF16": "0"}),
        ("xla", {"PJRT_DEVICE": "my_plugin"}),
        ("npu", {"HCCL_CONNECT_TIMEOUT": "600", "HCCL_SOCKET_IFNAME": "=eth0"}),
        ("cpu", {"GLOO_SOCKET_IFNAME": "lo", "DNNL_DEFAULT_FPMATH_MODE": "STRICT"}),
    ],
)
def test_harmless_settings(kind, environ):
    assert brief(inspect_variables(kind, environ)) == []


def test_forcing_and_forbidding_ptx_fails():
    inspection = inspect_variables("cuda", {"CUDA_FORCE_PTX_JIT": "1", "CUDA_DISABLE_PTX_JIT": "1"})
    assert brief(inspection)[0] == "variable-invalid fail environment"


def test_other_stacks_of_the_same_kind_ignore_the_variables(site):
    site.add_torch(hip="6.4").add("torch_tpu", "0.2.0")
    assert brief(inspect_variables("cuda", {"NVIDIA_TF32_OVERRIDE": "1"})) == []
    assert brief(inspect_variables("tpu", {"XLA_USE_BF16": "1"})) == []


def test_unknown_interfaces_are_not_checked(machine):
    machine.remove("/proc/net/dev")
    inspection = inspect_variables("cuda", {"NCCL_SOCKET_IFNAME": "eth0"})
    assert (inspection.findings, len(inspection.not_checked)) == ([], 1)


def test_value_is_shown_as_plain_text():
    assert only(inspect_variables("tpu", {"PJRT_DEVICE": "\x1b[31mx\ny\a"})).message.isprintable()


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(st.text("0123,-+ GPUMIab²\n\x1b"), st.booleans())
def test_any_visibility_list_picks_distinct_devices_that_exist(value, strict):
    selection = select("LIST", {"LIST": value}, [["GPU-a"], ["GPU-b", "MIG-a"], ["GPU-ab"]], strict=strict)
    assert sorted(selection.chosen) == sorted(set(selection.chosen) & {0, 1, 2})
    finding = selection.finding()
    assert finding is None or finding.message.isprintable()


def test_tf32_variable_of_nvidias_images_is_only_a_note():
    found = inspect_variables("cuda", {"TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": "1"})
    assert brief(found) == ["variable-arithmetic note environment"]
