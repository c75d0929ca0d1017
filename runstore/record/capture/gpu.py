"""The NVIDIA GPUs that this process may use. NVML reads them without starting CUDA."""

import os
from contextlib import suppress
from functools import cache
from typing import Any


def names() -> list[str]:
    """Return the model name of each GPU."""
    models = []
    for nvml, handle in _devices():
        with suppress(nvml.NVMLError):
            models.append(nvml.nvmlDeviceGetName(handle))
    return models


def readings() -> dict[str, float]:
    """Read each GPU's load, memory, power and temperature."""
    values = {}
    for index, (nvml, handle) in enumerate(_devices()):
        # Each on its own, since not every device has every sensor.
        with suppress(nvml.NVMLError):
            values[f"gpu{index}/percent"] = nvml.nvmlDeviceGetUtilizationRates(handle).gpu
        with suppress(nvml.NVMLError):
            values[f"gpu{index}/memory_bytes"] = nvml.nvmlDeviceGetMemoryInfo(handle).used
        with suppress(nvml.NVMLError):
            values[f"gpu{index}/watts"] = nvml.nvmlDeviceGetPowerUsage(handle) / 1000
        with suppress(nvml.NVMLError):
            sensor = nvml.NVML_TEMPERATURE_GPU
            values[f"gpu{index}/celsius"] = nvml.nvmlDeviceGetTemperature(handle, sensor)
    return values


@cache
def _devices() -> list[tuple[Any, Any]]:
    import pynvml as nvml

    try:
        nvml.nvmlInit()
        handles = [nvml.nvmlDeviceGetHandleByIndex(i) for i in range(nvml.nvmlDeviceGetCount())]
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        if visible is not None and "MIG-" not in visible:
            known = [(str(i), nvml.nvmlDeviceGetUUID(h), h) for i, h in enumerate(handles)]
            handles = [
                handle
                for name in map(str.strip, visible.split(","))
                for index, uuid, handle in known
                if name == index or (name.startswith("GPU-") and uuid.startswith(name))
            ]
    except nvml.NVMLError:  # no driver
        return []
    return [(nvml, handle) for handle in handles]
