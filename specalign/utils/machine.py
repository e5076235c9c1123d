"""The hardware and software that a figure was measured on."""

import platform
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

import specalign


def describe_hardware(device: torch.device) -> dict[str, Any]:
    return {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else _cpu_name(),
        "cpu_features": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        "system": f"{platform.system()} {platform.machine()}",
    }


def describe_software() -> dict[str, str]:
    libraries = {name: metadata.version(name) for name in ("torch", "transformers", "peft")}
    return {"specalign": specalign.__version__, "python": platform.python_version()} | libraries


def _cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor() or "CPU")
