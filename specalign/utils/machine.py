"""Describes the hardware and software that a figure was measured on."""

import platform
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

import specalign


def describe_hardware(device: torch.device) -> dict[str, Any]:
    """Returns the device's name and the host's CPU settings, as reports store them."""
    device_name = torch.cuda.get_device_name(device) if device.type == "cuda" else _cpu_name()
    return {
        "device": device_name,
        "cpu_features": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        "system": f"{platform.system()} {platform.machine()}",
    }


def describe_software() -> dict[str, str]:
    """Returns the versions of specalign, Python and the libraries that run the model."""
    return {
        "specalign": specalign.__version__,
        "python": platform.python_version(),
        "torch": metadata.version("torch"),
        "transformers": metadata.version("transformers"),
        "peft": metadata.version("peft"),
    }


def _cpu_name() -> str:
    """Returns the CPU's model name. On Linux, `platform.processor` gives only the architecture."""
    cpu_info = Path("/proc/cpuinfo")
    if cpu_info.exists():
        for line in cpu_info.read_text().splitlines():
            if line.startswith("model name"):
                _, _, name = line.partition(":")
                return name.strip()
    return platform.processor() or "CPU"
