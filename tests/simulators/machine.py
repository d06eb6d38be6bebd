"""Builds the /sys, /dev and /proc of a made-up machine.

machine = Machine(tmp_path / "machine").add_gpus(8)
machine.set_nvml(gpus=[{}] * 7)
environment.update(machine.variables())
"""

import importlib.util
import json
import os
import uuid
from pathlib import Path

from tests.simulators import amdgpu, ascend_tools

NVML_FOLDER = Path(__file__).parent / "nvml"
TORCH_FOLDER = Path(importlib.util.find_spec("torch").origin).parent
UPTIME = 100_000
TPU_IDS = {
    "v2": (0x0027, 0x004E),
    "v3": (0x0027, 0x004F),
    "v4": (0x005E, 0),
    "v5p": (0x0062, 0),
    "v5e": (0x0063, 0),
    "v6e": (0x006F, 0),
    "7x": (0x0076, 0),
}


def gpu_address(index):
    """Where this tree, the fake NVML and the simulated CUDA all put a GPU."""
    return f"0000:{0x10 + index:02x}:00.0"


def gpu_uuid(index):
    return f"GPU-{uuid.UUID(int=index + 1)}"


class Machine:
    """At first a healthy host, not a container, with no accelerator."""

    def __init__(self, root):
        self.root = Path(root)
        self._logged = 0
        (self.root / "dev/shm").mkdir(parents=True)
        self.write("/proc/mounts", "udev /dev devtmpfs rw 0 0")
        self.write("/proc/uptime", f"{UPTIME}.25 1.00")
        self.write("/proc/net/dev", "Inter-|   Receive\n face |bytes\n    lo: 1 2\n  eth0: 3 4")
        self.set_memory(available=256 * 2**30)
        self.set_limits()
        self.log("Linux version 6.8.0", age=UPTIME)
        self.add_pci("0000:00:00.0", vendor=0x8086, device=0x1237, pci_class=0x060000)
        self.set_nvml(errors={"*": "LIBRARY_NOT_FOUND"})

    def variables(self):
        """What makes a process see this machine. PYTHONPATH extends the present one."""
        return {
            "ACCELSMOKE_HOST_ROOT": str(self.root),
            "FAKE_NVML": str(self.path("/nvml.json")),
            "PYTHONPATH": os.pathsep.join(filter(None, [str(NVML_FOLDER), os.environ.get("PYTHONPATH")])),
        }

    def path(self, name):
        return self.root / name.lstrip("/")

    def write(self, name, text=""):
        self.path(name).parent.mkdir(parents=True, exist_ok=True)
        self.path(name).write_text(f"{text}\n")
        return self

    def link(self, name, target):
        self.path(name).parent.mkdir(parents=True, exist_ok=True)
        self.path(name).unlink(missing_ok=True)
        self.path(name).symlink_to(target)
        return self

    def remove(self, *names):
        for name in names:
            self.path(name).unlink()
        return self

    def deny(self, *names):
        """Leave the files listed but closed, also to root, as a device cgroup does."""
        for name in names:
            self.link(name, "denied")
        return self

    def make_container(self):
        return self.write("/proc/mounts", "tmpfs /dev tmpfs rw 0 0")

    def set_memory(self, available):
        return self.write("/proc/meminfo", f"MemTotal: {2**30} kB\nMemAvailable: {available // 1024} kB")

    def set_limits(self, open_files=65536, locked_memory="unlimited"):
        rows = [("Max open files", open_files, "files"), ("Max locked memory", locked_memory, "bytes")]
        lines = [f"{name:<26}{value:<21}{value:<21}{unit}" for name, value, unit in rows]
        return self.write("/proc/self/limits", "\n".join(lines))

    def set_nvml(self, **state):
        """See nvml/pynvml.py. The file is replaced in one step, since a run may be reading it."""
        self.write("/nvml.draft", json.dumps(state)).path("/nvml.draft").replace(self.path("/nvml.json"))
        return self

    def log(self, text, age=0):
        """Add a line to the kernel log, `age` seconds old."""
        with self.path("/dev/kmsg").open("a") as file:
            file.write(f"4,{self._logged},{(UPTIME - age) * 10**6},-;{text}\n")
        self._logged += 1
        return self

    def add_process(self, pid, name, holds=(), parent=0):
        self.write(f"/proc/{pid}/comm", name).write(f"/proc/{pid}/status", f"PPid:\t{parent}")
        for number, target in enumerate(holds, start=3):
            self.link(f"/proc/{pid}/fd/{number}", target)
        return self

    def add_pci(self, address, vendor, device, pci_class, driver=None, subsystem=0, slot_width=16):
        port = f"/sys/devices/port-{address}"
        self.write(f"{port}/max_link_width", slot_width)
        for name, value in {
            "vendor": vendor,
            "device": device,
            "class": pci_class,
            "subsystem_device": subsystem,
        }.items():
            self.write(f"{port}/{address}/{name}", f"{value:#06x}")
        self.link(f"/sys/bus/pci/devices/{address}", f"../../../devices/port-{address}/{address}")
        return self.bind(address, driver)

    def bind(self, address, driver):
        name = f"/sys/bus/pci/devices/{address}/driver"
        self.path(name).unlink(missing_ok=True)
        return self.link(name, f"../../../bus/pci/drivers/{driver}") if driver else self

    def add_gpus(self, count, driver_version="580.178.04"):
        """H200s, healthy at every layer. The installed torch passes for a CUDA build."""
        self.write(f"{TORCH_FOLDER}/version.py", "__version__ = '2.13.0+cu130'\ncuda = '13.0'")
        for index in range(count):
            self.add_pci(gpu_address(index), 0x10DE, 0x2335, 0x030200, "nvidia").write(f"/dev/nvidia{index}")
        self.write("/dev/nvidiactl").write("/dev/nvidia-uvm").write("/usr/lib64/libcuda.so.1")
        banner = f"NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  {driver_version}  Release Build"
        return self.write("/proc/driver/nvidia/version", banner).set_nvml(gpus=[{}] * count, driver=driver_version)

    def add_nvswitches(self):
        for index in range(4):
            self.add_pci(f"0000:{5 + index:02x}:00.0", 0x10DE, 0x22A3, 0x068000, "nvidia-nvswitch")
        return self

    def set_nvidia_smi(self, output):
        self.write("/usr/bin/nvidia-smi.txt", output).write("/usr/bin/nvidia-smi", '#!/bin/sh\n/bin/cat "$0.txt"')
        self.path("/usr/bin/nvidia-smi").chmod(0o755)
        return self

    def add_amd_gpus(self, count):
        """MI300Xs in one hive. See amdgpu.py for other models, and for faults."""
        amdgpu.add_gpus(self, count)
        return self

    def add_tpus(self, count, generation="v5e"):
        """Up to v4 the nodes are /dev/accelN; later ones are /dev/vfio/N, counted here from 10."""
        device, subsystem = TPU_IDS[generation]
        uses_vfio = generation not in ("v2", "v3", "v4")
        functions = range(2 if generation == "7x" else 1)
        addresses = [f"0000:00:{4 + chip:02x}.{function}" for chip in range(count) for function in functions]
        for index, address in enumerate(addresses):
            self.add_pci(address, 0x1AE0, device, 0xFF0000, "vfio-pci" if uses_vfio else "accel", subsystem)
            if uses_vfio:
                self.link(f"/sys/bus/pci/devices/{address}/iommu_group", f"../../../kernel/iommu_groups/{10 + index}")
                self.write(f"/dev/vfio/{10 + index}").write("/dev/vfio/vfio")
            else:
                self.write(f"/dev/accel{index}")
        return self

    def add_npus(self, count, model=0xD802):
        """A2s. A 910A's model is 0xD801, and a 310P's 0xD500."""
        for index in range(count):
            self.add_pci(f"0000:{0xC1 + index:02x}:00.0", 0x19E5, model, 0x120000, "devdrv_device_driver")
            self.write(f"/dev/davinci{index}")
        self.write("/dev/davinci_manager").write("/dev/hisi_hdc").write("/dev/devmm_svm")
        self.write("/usr/local/Ascend/driver/version.info", "Version=24.1.rc1")
        ascend_tools.answer_as_healthy(self, count)
        return self.set_npu_smi(npu_smi_table([{}] * count))

    def set_npu_smi(self, output, status=0):
        """What `npu-smi info` prints. See ascend_tools.py for its other answers."""
        ascend_tools.answer(self, "npu-smi info", output, status)
        return self

    def add_infiniband(
        self, adapter, state="4: ACTIVE", physical="5: LinkUp", rate=400, times_down=0, board="MT_1", layer="InfiniBand"
    ):
        self.write("/dev/infiniband/uverbs0").write(f"/sys/class/infiniband/{adapter}/board_id", board)
        files = {
            "state": state,
            "phys_state": physical,
            "rate": f"{rate} Gb/sec (4X NDR)",
            "link_layer": layer,
            "counters/link_downed": times_down,
        }
        for name, text in files.items():
            self.write(f"/sys/class/infiniband/{adapter}/ports/1/{name}", text)
        return self


def npu_smi_table(chips, name="910B3"):
    """`npu-smi info` of an A2 server. Each chip may give its health, temperature, used_mib and processes."""
    rule = "+" + "=" * 90 + "+"
    lines = [
        "| NPU   Name   | Health | Power(W)    Temp(C)           Hugepages-Usage(page)|",
        "| Chip         | Bus-Id | AICore(%)   Memory-Usage(MB)  HBM-Usage(MB)        |",
    ]
    for card, chip in enumerate(chips):
        lines += [
            rule,
            f"| {card}  {name} | {chip.get('health', 'OK')} | 95.5   {chip.get('temperature', 41)}   0    / 0 |",
            f"| 0 | 0000:{0xC1 + card:02X}:00.0 | 0    0    / 0    {chip.get('used_mib', 3300):<5}/ 65536 |",
        ]
    lines += [rule, "| NPU     Chip | Process id | Process name | Process memory(MB) |", rule]
    for card, chip in enumerate(chips):
        rows = [f"| {card}       0 | {pid} | {name} | 686 |" for pid, name in chip.get("processes", ())]
        lines += [*(rows or [f"| No running processes found in NPU {card} |"]), rule]
    return "\n".join(lines)
