"""Triton's metrics of the machine: its processors, its memory and its GPUs."""

import functools
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import psutil
from prometheus_client.core import GaugeMetricFamily, Metric


def host_metrics() -> Iterator[Metric]:
    memory = psutil.virtual_memory()
    yield GaugeMetricFamily("nv_cpu_utilization", "Busy share since the last scrape.", psutil.cpu_percent() / 100)
    yield GaugeMetricFamily("nv_cpu_memory_total_bytes", "The machine's memory.", memory.total)
    yield GaugeMetricFamily("nv_cpu_memory_used_bytes", "Memory in use.", memory.total - memory.available)
    if nvml := _nvml():
        yield from _gpu_metrics(nvml)


@functools.cache
def _nvml() -> Any:
    """NVIDIA's management library, if it and a driver are installed."""
    with suppress(ImportError):
        import pynvml

        with suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            return pynvml
    return None


def _gpu_metrics(nvml: Any) -> Iterator[Metric]:
    readings: dict[str, tuple[str, Callable[[Any], float]]] = {
        "nv_gpu_utilization": ("Busy share.", lambda gpu: nvml.nvmlDeviceGetUtilizationRates(gpu).gpu / 100),
        "nv_gpu_memory_total_bytes": ("The GPU's memory.", lambda gpu: nvml.nvmlDeviceGetMemoryInfo(gpu).total),
        "nv_gpu_memory_used_bytes": ("Memory in use.", lambda gpu: nvml.nvmlDeviceGetMemoryInfo(gpu).used),
        "nv_gpu_power_usage": ("Watts.", lambda gpu: nvml.nvmlDeviceGetPowerUsage(gpu) / 1000),
        "nv_gpu_power_limit": ("Watts.", lambda gpu: nvml.nvmlDeviceGetPowerManagementLimit(gpu) / 1000),
        "nv_energy_consumption": ("Joules.", lambda gpu: nvml.nvmlDeviceGetTotalEnergyConsumption(gpu) / 1000),
    }
    for name, (meaning, read) in readings.items():
        family = GaugeMetricFamily(name, meaning, labels=["gpu_uuid"])
        for index in range(nvml.nvmlDeviceGetCount()):
            with suppress(nvml.NVMLError):  # Not every card has every sensor.
                gpu = nvml.nvmlDeviceGetHandleByIndex(index)
                family.add_metric([nvml.nvmlDeviceGetUUID(gpu)], read(gpu))
        yield family
