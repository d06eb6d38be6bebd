"""Ascend NPUs, through npu-smi, sysfs and the files of CANN."""
