"""Lists the GPUs that `plan.gpu` can name, with the figures of their makers' data sheets."""

from dataclasses import dataclass


@dataclass(frozen=True)
class GpuModel:
    """Gives one card's peak rates."""

    title: str
    teraflops: float  # dense, in bf16
    terabytes_per_second: float
    memory_gb: float


DEFAULT_GPU = "h100"
GPU_MODELS = {
    "l4": GpuModel("L4", 121, 0.3, 24),
    "l40s": GpuModel("L40S", 362, 0.864, 48),
    "rtx4090": GpuModel("RTX 4090", 165, 1.008, 24),
    "a100-40gb": GpuModel("A100 40GB", 312, 1.555, 40),
    "a100": GpuModel("A100 80GB SXM", 312, 2.039, 80),
    "h100": GpuModel("H100 SXM", 989, 3.35, 80),
    "h200": GpuModel("H200 SXM", 989, 4.8, 141),
    "b200": GpuModel("B200", 2250, 8.0, 180),
}
