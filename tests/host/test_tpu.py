import os

import pytest

from pytest_accelsmoke.host.readings import Holder
from pytest_accelsmoke.results import Device
from tests.host.findings import brief, only
from tests.host.looking import inspect_layers, open_monitor

NODES = [f"/dev/vfio/{group}" for group in range(10, 14)]
LOCK = "/tmp/libtpu_lockfile"


@pytest.fixture
def node(machine, site):
    return machine.add_tpus(4)


def look(torch_count, **environ):
    return inspect_layers("tpu", environ, torch_count)


def test_healthy_node(node):
    node.write(LOCK).add_process(77, "vfio-user", holds=["/dev/vfio/vfio"])
    assert brief(look(4)) == brief(look(None)) == []
    assert look(4).stack == {"tpu": "v5e"}


@pytest.mark.parametrize("kind", ["tpu", "npu", "xla", "cpu", "other"])
def test_no_device_always_gives_one_failure(machine, kind):
    assert brief(inspect_layers(kind, {}, 0)) == ["no-accelerator fail environment"]
    assert brief(inspect_layers(kind, {}, 2)) == []


def test_container_with_some_chips_or_none(node):
    node.make_container().remove(*NODES[:2])
    assert brief(look(None, TPU_VISIBLE_CHIPS="2,3")) == ["devices-withheld note environment"]
    node.remove(*NODES[2:])
    assert brief(look(None)) == ["container-without-devices fail environment"]


def test_chips_without_a_driver(node):
    node.remove(NODES[0]).bind("0000:00:04.0", None)
    assert brief(look(3)) == ["device-lost fail hardware"]
    for chip in range(1, 4):
        node.remove(NODES[chip]).bind(f"0000:00:0{4 + chip}.0", None)
    assert brief(look(None)) == ["driver-not-loaded fail system"]
    assert "v2-alpha-tpuv5-lite" in only(look(None)).fix


def test_closed_nodes(node):
    node.deny(*NODES)
    assert brief(look(0)) == ["devices-denied fail environment"]


def test_variables_that_hide_chips(node):
    assert brief(look(1, TPU_VISIBLE_CHIPS="0,9")) == ["variable-visibility warn environment"]
    assert brief(look(0, PJRT_DEVICE="CPU")) == ["devices-hidden fail environment"]
    assert brief(look(0)) == ["torch-sees-none fail unknown"]


def test_holder_is_named(node):
    node.add_process(4242, "vllm", holds=NODES[3:])
    assert brief(look(None)) == brief(look(0)) == brief(inspect_layers("xla", {}, None)) == ["device-busy fail busy"]
    assert "vllm (PID 4242)" in only(look(None)).message
    facts = open_monitor("tpu").facts(Device("tpu:0", "TPU v5e"))
    assert (facts.holders, facts.exclusive) == ([Holder(4242, "vllm")], True)


def test_holder_of_a_chip_that_we_do_not_want_is_no_obstacle(node):
    node.add_process(4242, "vllm", holds=NODES[3:])
    assert brief(look(None, TPU_VISIBLE_CHIPS="0")) == ["devices-withheld note environment"]
    assert brief(inspect_layers("xla", {"PJRT_DEVICE": "CPU"}, None)) == []


def test_our_own_worker_is_no_holder(node):
    node.add_process(5_000_000, "runtime", parent=os.getppid())
    node.add_process(5_000_001, "worker", holds=NODES, parent=5_000_000)
    assert brief(look(None)) == []


def test_lock_file_blocks_only_a_stack_that_takes_the_lock(node, site):
    node.deny(LOCK)
    assert brief(look(None)) == ["tpu-lock-file fail busy"]
    node.add_process(9, "jax", holds=[LOCK])
    assert "jax (PID 9)" in only(look(None)).message
    site.add("torch_xla", "2.9.0")
    assert brief(look(None)) == []
