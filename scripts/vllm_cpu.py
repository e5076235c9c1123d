"""Runs vLLM's command line with the CPU kernels that install_vllm_cpu.sh builds, on one thread."""

import os
from typing import Any

os.environ.update(
    VLLM_TARGET_DEVICE="cpu",
    CUDA_VISIBLE_DEVICES="",
    TRITON_INTERPRET="1",
    OMP_NUM_THREADS="1",
    VLLM_CPU_OMP_THREADS_BIND="nobind",
    VLLM_CPU_KVCACHE_SPACE="1",  # GB
    VLLM_MLA_DISABLE="1",  # the CPU's kernel for latent attention takes only DeepSeek's own sizes
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
    # A forked engine need not import vLLM again, and keeps the changes below.
    VLLM_WORKER_MULTIPROC_METHOD="fork",
    # Nothing leaves this machine.
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    VLLM_NO_USAGE_STATS="1",
)


def keep_broadcast_masks_boolean() -> None:
    """Triton's interpreter broadcasts a scalar comparison as its operands' type. DFlash 2 uses one as a mask."""
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    create_splat = InterpreterBuilder.create_splat

    def create_typed_splat(builder: Any, result_type: Any, scalar: Any) -> Any:
        if scalar.data.dtype == bool:
            scalar = TensorHandle(scalar.data, tl.int1)
        return create_splat(builder, result_type, scalar)

    InterpreterBuilder.create_splat = create_typed_splat


def main() -> None:
    import torch

    # Only the AVX2 kernels are built, and vLLM would look for others on a newer CPU.
    for feature in ("avx512", "avx512_bf16", "amx_tile", "amx_fp16"):
        setattr(torch.cpu, f"_is_{feature}_supported", lambda: False)

    from vllm.entrypoints.cli.main import main as vllm_main
    from vllm.model_executor.models import registry

    # vLLM inspects each model class in a new process, which takes 20 s, so that CUDA stays out of this one.
    registry._run_in_subprocess = lambda function: function()
    keep_broadcast_masks_boolean()
    vllm_main()


if __name__ == "__main__":
    main()
