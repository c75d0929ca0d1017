"""The NVIDIA GPUs that this process may use. NVML reads them without starting CUDA."""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

# Each reading's name, and how it is taken from NVML and a device's handle.
_SENSORS: dict[str, Callable[[Any, Any], float]] = {
    "percent": lambda nvml, gpu: nvml.nvmlDeviceGetUtilizationRates(gpu).gpu,
    "memory_bytes": lambda nvml, gpu: nvml.nvmlDeviceGetMemoryInfo(gpu).used,
    "watts": lambda nvml, gpu: nvml.nvmlDeviceGetPowerUsage(gpu) / 1000,
    "celsius": lambda nvml, gpu: nvml.nvmlDeviceGetTemperature(gpu, nvml.NVML_TEMPERATURE_GPU),
}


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
        for name, read in _SENSORS.items():
            with suppress(nvml.NVMLError):  # not every device has every sensor
                values[f"gpu{index}/{name}"] = read(nvml, handle)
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
