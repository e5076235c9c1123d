"""Compiles the variants of the Triton kernels for one NVIDIA architecture, such as 80, with no GPU."""

import itertools
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from specalign.kernels.attention_triton import (
    MAX_SPLITS,
    attention_kernel,
    choose_launch_config,
    merge_kernel,
    padded_head_size,
)
from specalign.kernels.divergence_triton import CONSTANTS, divergence_kernel
from specalign.kernels.loss import Loss
from specalign.kernels.rejection_triton import residual_kernel
from specalign.kernels.softmax_triton import block_stats_kernel
from specalign.kernels.verify_triton import walk_kernel

ARGUMENTS_BY_TYPE = {
    "fp32": ["inverse_temperature", "scale", "soft_cap", *Loss._fields],
    "i32": [
        *("num_nodes", "vocab_size", "num_blocks"),
        *("num_queries", "num_step_entries", "capacity", "num_splits", "window"),
        *(name for name in attention_kernel.arg_names if name.endswith("_stride")),
    ],
    "*i1": ["tree_mask"],
    "*bf16": ["logits", "draft_logits", "floors", "student", "teacher", "gradient", "output"],
    "*fp32": [
        "maxima",
        "exp_sums",
        "residual_sums",
        "uniforms",
        "offsets",
        "coverage",
        "weights",
        "losses",
        "overlaps",
        "split_outputs",
        "log_denominators",
    ],
    "*i64": ["tokens", "parents", "result", "labels", "ranks", "slots", "lengths", "positions"],
}
TYPES = {name: type_name for type_name, names in ARGUMENTS_BY_TYPE.items() for name in names}

SIZES = [
    {"PADDED_BLOCKS": 64, "PADDED_NODES": 128},
    # Triton turns an integer argument of 1 into a constant, as with a small vocabulary.
    {"PADDED_BLOCKS": 1, "PADDED_NODES": 128, "num_blocks": 1},
]
FLAGS = ("GREEDY", "TRUNCATED", "SAMPLED_CHAIN", "BLOCK_VERIFICATION")
MODES = [
    (),
    ("GREEDY",),
    ("TRUNCATED",),
    ("SAMPLED_CHAIN",),
    ("SAMPLED_CHAIN", "BLOCK_VERIFICATION"),
    ("TRUNCATED", "SAMPLED_CHAIN"),
    ("TRUNCATED", "SAMPLED_CHAIN", "BLOCK_VERIFICATION"),
]

# The most shared memory that a program may have. sm_80's is that of sm_86 and sm_89, which get the same kernels.
SHARED_MEMORY_BYTES = {80: 99 * 1024, 86: 99 * 1024, 89: 99 * 1024, 90: 227 * 1024}
POINTER_TYPES = {torch.bfloat16: "*bf16", torch.float16: "*fp16", torch.float32: "*fp32"}
# The dtype, key size, value size and group size. They include the largest head of every launch configuration.
ATTENTION_HEADS = [
    (torch.bfloat16, 128, 128, 4),
    (torch.bfloat16, 256, 256, 2),
    (torch.bfloat16, 512, 512, 8),
    (torch.float16, 192, 128, 1),
    (torch.float16, 6, 6, 7),
    (torch.float32, 128, 128, 3),
    (torch.float32, 256, 256, 2),
]
ATTENTION_FLAGS = ("IS_CAUSAL", "IS_SPLIT", "HAS_WINDOW", "HAS_SOFT_CAP", "HAS_SINKS")
ATTENTION_MODES = [("IS_CAUSAL",), ("IS_SPLIT", "HAS_WINDOW", "HAS_SOFT_CAP", "HAS_SINKS")]


def build(kernel, values, types=TYPES, multiples_of_16=(), **options):
    """Compiles a kernel, with those of `values` that it takes as constants."""
    architecture = int(sys.argv[1])
    constants = {name: values[name] for name in kernel.arg_names if name in values}
    signature = {name: "constexpr" if name in constants else types[name] for name in kernel.arg_names}
    attributes = {(kernel.arg_names.index(name),): [["tt.divisibility", 16]] for name in multiples_of_16}
    source = ASTSource(kernel, signature, constants, attributes)

    compiled = triton.compile(source, GPUTarget("cuda", architecture, 32), options)
    assert compiled.asm["cubin"]
    assert f".target sm_{architecture}" in compiled.asm["ptx"]
    assert compiled.metadata.shared <= SHARED_MEMORY_BYTES[architecture], (compiled.metadata.shared, constants)
    return compiled


def build_attention(dtype, key_size, value_size, group_size, config, mode):
    """Compiles `attention_kernel` as `attention_fused` would launch it on a contiguous cache."""
    values = {flag: flag in mode for flag in ATTENTION_FLAGS}
    values |= {"GROUP_SIZE": group_size, "BLOCK_ROWS": config.block_rows, "BLOCK_ENTRIES": config.block_entries}
    values["BOUNDARY_ENTRIES"] = config.boundary_entries
    for name, size in (("KEY", key_size), ("VALUE", value_size)):
        values |= {f"{name}_ENTRY_STRIDE": size, f"{name}_SIZE": size, f"PADDED_{name}_SIZE": padded_head_size(size)}

    types = TYPES | dict.fromkeys(["queries", "keys", "values", "sinks"], POINTER_TYPES[dtype])
    types["output"] = "*fp32" if "IS_SPLIT" in mode else POINTER_TYPES[dtype]

    # Only aligned loads are pipelined through shared memory, so its size is realistic only with these.
    aligned = ["queries", "keys", "values", "output", "log_denominators"]
    if key_size % 16 == 0:
        aligned += [name for name in attention_kernel.arg_names if name.startswith(("query_", "key_", "value_"))]
    return build(attention_kernel, values, types, aligned, num_warps=config.num_warps, num_stages=config.num_stages)


def main():
    for kernel in (block_stats_kernel, residual_kernel, walk_kernel):
        for sizes, mode in itertools.product(SIZES, MODES):
            build(kernel, sizes | {"BLOCK": 2048} | {flag: flag in mode for flag in FLAGS})
        print(kernel.__name__)

    build(divergence_kernel, CONSTANTS | {"BLOCK": 4096, "NUM_BLOCKS": 32}, num_warps=16)
    print(divergence_kernel.__name__)

    for dtype, key_size, value_size, group_size in ATTENTION_HEADS:
        configs = {choose_launch_config(num_rows, key_size, dtype) for num_rows in (1, 64, 2048)}
        # The first head also gets the branches that ATTENTION_MODES leaves out.
        is_first = (dtype, key_size, value_size, group_size) == ATTENTION_HEADS[0]
        modes = [*ATTENTION_MODES, (), ATTENTION_FLAGS] if is_first else ATTENTION_MODES
        for config, mode in itertools.product(configs, modes):
            build_attention(dtype, key_size, value_size, group_size, config, mode)
    print(attention_kernel.__name__)

    for value_size in (6, 128, 256):
        sizes = {"VALUE_SIZE": value_size, "PADDED_VALUE_SIZE": padded_head_size(value_size)}
        build(merge_kernel, sizes | {"PADDED_SPLITS": MAX_SPLITS})
    print(merge_kernel.__name__)


if __name__ == "__main__":
    main()
