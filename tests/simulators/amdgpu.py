"""What the amdgpu driver and amd-smi show on a made-up machine, laid out as in Linux's drivers/gpu/drm/amd."""

import json

MI300X, MI250X, MI100, RX6700 = (0x74A1, 0x120000), (0x7408, 0x038000), (0x738C, 0x038000), (0x73DF, 0x030000)
NODES = "/sys/class/kfd/kfd/topology/nodes"
BLOCKS = ("umc", "sdma", "gfx", "mmhub", "xgmi_wafl")


class Gpu:
    def __init__(self, machine, address):
        self.machine, self.address = machine, address
        self.folder = f"/sys/bus/pci/devices/{address}"
        # One of each for every partition.
        self.nodes, self.render_nodes, self.gpu_ids = [], [], []

    def write(self, **files):
        """In a name, `__` stands for a slash."""
        for name, text in files.items():
            self.machine.write(f"{self.folder}/{name.replace('__', '/')}", text)
        return self

    def set_errors(self, block="umc", ue=0, ce=0, de=0):
        return self.write(**{f"ras__{block}_err_count": f"ue: {ue}\nce: {ce}" + f"\nde: {de}" * (block == "umc")})

    def set_bad_pages(self, flags):
        lines = (f"{page:#010x} : 0x00001000 : {flag}" for page, flag in enumerate(flags))
        return self.write(ras__gpu_vram_bad_pages="\n".join(lines))

    def set_sensors(self, **values):
        return self.write(**{f"hwmon__hwmon3__{name}": value for name, value in values.items()})

    def set_links(self, counts, hive=77):
        return self.write(xgmi_hive_info__xgmi_hive_id=hive, xgmi_num_links=" ".join(f"{one:02x}" for one in counts))

    def set_config(self, data):
        self.machine.path(f"{self.folder}/config").write_bytes(data)
        return self

    def log(self, text, age=0):
        self.machine.log(f"amdgpu {self.address}: amdgpu: {text}", age)
        return self

    def add_user(self, pid, name, vram=1 << 30, partition=0):
        self.machine.add_process(pid, name, ["/dev/kfd"])
        self.machine.write(f"/sys/class/kfd/kfd/proc/{pid}/vram_{self.gpu_ids[partition]}", vram)
        return self

    def withhold(self):
        """As a device cgroup does, which also closes the GPU's part of the topology."""
        self.machine.deny(*self.render_nodes, *(f"{node}/properties" for node in self.nodes))


def add_gpu(machine, address, model=MI300X, partitions=1, unique_id=0):
    """A GPU with no optional file: no RAS, no links and no sensors."""
    machine.add_pci(address, 0x1002, *model, "amdgpu").write("/dev/kfd")
    machine.write(f"{NODES}/0/properties", "cpu_cores_count 96\nsimd_count 0\nlocation_id 0\ndrm_render_minor 0")
    gpu = Gpu(machine, address).set_config(b"\x02\x10" + bytes(62))
    domain, bus, slot = (int(part, 16) for part in address[:-2].split(":"))
    for partition in range(partitions):
        number = len(list(machine.path(NODES).iterdir()))
        properties = {
            "simd_count": 1216 // partitions,
            "location_id": bus << 8 | slot << 3 | partition,
            "domain": domain,
            "drm_render_minor": 127 + number,
            "unique_id": unique_id,
        }
        gpu.nodes.append(f"{NODES}/{number}")
        gpu.render_nodes.append(f"/dev/dri/renderD{127 + number}")
        gpu.gpu_ids.append(50000 + number)
        machine.write(f"{NODES}/{number}/properties", "\n".join(f"{name} {one}" for name, one in properties.items()))
        machine.write(f"{NODES}/{number}/gpu_id", gpu.gpu_ids[-1]).write(gpu.render_nodes[-1])
    if model == MI300X:
        gpu.write(current_compute_partition={1: "SPX", 2: "DPX", 8: "CPX"}[partitions])
    return gpu


def add_gpus(machine, count, model=MI300X, partitions=1):
    """Healthy GPUs in one hive, at the addresses where the simulated torch.cuda puts its devices."""
    gpus = [
        add_gpu(machine, f"0000:{0x10 + index:02x}:00.0", model, partitions, 0xA0 + index) for index in range(count)
    ]
    for index, gpu in enumerate(gpus):
        for block in BLOCKS:
            gpu.set_errors(block)
        gpu.set_bad_pages("").set_links([int(other != index) for other in range(count)])
        gpu.set_sensors(temp2_input=45000, temp2_crit=100000, power1_input=140_000_000, freq1_input=132_000_000)
        gpu.write(product_name="AMD Instinct", serial_number=f"69240{index}", vbios_version="113-M3000100-102")
        gpu.write(pcie_replay_count=0, xgmi_error=0)
    machine.write("/sys/module/amdgpu/version", "6.10.5")
    return gpus


def set_amd_smi(machine, gpus, metrics):
    """`metrics` is what `amd-smi metric --json` prints, as a value or as text."""
    program = "/opt/rocm/bin/amd-smi"
    machine.write(f"{program}.list", json.dumps([{"gpu": index, "bdf": one.address} for index, one in enumerate(gpus)]))
    machine.write(f"{program}.metric", metrics if isinstance(metrics, str) else json.dumps(metrics))
    machine.write(program, '#!/bin/sh\n/bin/cat "$0.$1"').path(program).chmod(0o755)
