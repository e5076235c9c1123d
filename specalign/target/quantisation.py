"""Says what transformers does with a quantised model: how large it is once loaded, and which kernels it fetches."""

from typing import Any

import torch
from huggingface_hub import snapshot_download
from transformers.utils import is_kernels_available

from specalign.target.source import ModelSource
from specalign.utils.errors import UserError, first_line

# Quantised weights are stored with their scales, which add about a tenth.
_SCALES_OVERHEAD = 1.1

# The kernels that transformers fetches from the Hub as it loads or runs each `quant_method`, with their versions.
_HUB_KERNELS = {
    "eetq": {"kernels-community/quantization-eetq": 1},
    "fbgemm_fp8": {"kernels-community/fp8-fbgemm": 1},
    "fp8": {"kernels-community/finegrained-fp8": 4, "kernels-community/deep-gemm": 2},
    "mxfp4": {"kernels-community/gpt-oss-triton-kernels": 1, "kernels-community/megablocks": 1},
}

# The oldest GPUs that run these formats as they are stored.
_MIN_CAPABILITIES = {"fp8": (8, 9), "mxfp4": (7, 5)}


def bytes_per_weight(source: ModelSource) -> float:
    """Estimates the stored size of one weight of a quantised layer."""
    settings = _settings(source)
    groups = (settings.get("config_groups") or {}).values()
    bits_by_group = [(group.get("weights") or {}).get("num_bits", 0) for group in groups]

    num_bits = settings.get("bits") or max(bits_by_group, default=0)
    if not num_bits:
        is_four_bit = settings.get("load_in_4bit") or "4" in str(settings.get("quant_method"))
        num_bits = 4 if is_four_bit else 8
    return _SCALES_OVERHEAD * num_bits / 8


def is_dequantised(source: ModelSource, device: torch.device) -> bool:
    """Returns whether transformers expands the quantised weights on this device. A GPU elsewhere counts as recent."""
    method = _settings(source).get("quant_method")
    if method == "compressed-tensors":
        return True
    if method not in _MIN_CAPABILITIES:
        return False

    if method == "mxfp4" and not is_kernels_available():
        return True
    if device.type == "cpu":
        return method == "fp8"
    return torch.cuda.is_available() and torch.cuda.get_device_capability() < _MIN_CAPABILITIES[method]


def fetch_hub_kernels(source: ModelSource) -> list[str]:
    """Puts the kernels that transformers will ask for into the Hub's cache, and returns their repositories.

    Every build is fetched, since the node that downloads may have no GPU. None is imported.
    """
    if not source.is_quantised or not is_kernels_available():
        return []  # without the `kernels` package, transformers fetches none

    versions = _HUB_KERNELS.get(_settings(source).get("quant_method", ""), {})
    for repository, version in versions.items():
        try:
            snapshot_download(repository, repo_type="kernel", revision=f"v{version}", allow_patterns="build/*")
        except Exception as error:  # the Hub client raises whatever its HTTP library does
            raise UserError(f"Cannot fetch {repository}, which {source.name} needs: {first_line(error)}") from error
    return list(versions)


def _settings(source: ModelSource) -> dict[str, Any]:
    return source.config.quantization_config
