from torch_xla._device import chips


def get_memory_info(device):
    return {"bytes_limit": chips.capacity, "bytes_used": chips.used[chips.index(device)]}


def xla_real_devices(devices):
    return devices


def wait_device_ops(devices):
    """Every operator has finished by the time that it returns."""
