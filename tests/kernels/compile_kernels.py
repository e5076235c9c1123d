"""Compiles every variant of the Triton kernels for one NVIDIA architecture, such as 80, with no GPU."""

import itertools
import sys

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from specalign.kernels.divergence_triton import CONSTANTS, divergence_kernel
from specalign.kernels.loss import Loss
from specalign.kernels.rejection_triton import residual_kernel
from specalign.kernels.softmax_triton import block_stats_kernel
from specalign.kernels.verify_triton import walk_kernel

ARGUMENTS_BY_TYPE = {
    "fp32": ["inverse_temperature", *Loss._fields],
    "i32": ["num_nodes", "vocab_size", "num_blocks"],
    "*bf16": ["logits", "draft_logits", "floors", "student", "teacher", "gradient"],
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
    ],
    "*i64": ["tokens", "parents", "result", "labels", "ranks"],
}
TYPES = {name: type_name for type_name, names in ARGUMENTS_BY_TYPE.items() for name in names}

SIZES = [
    {"PADDED_BLOCKS": 64, "PADDED_NODES": 8},
    # Triton turns an integer argument of 1 into a constant, as with plain decoding or a small vocabulary.
    {"PADDED_BLOCKS": 1, "PADDED_NODES": 1, "num_nodes": 1, "num_blocks": 1},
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


def build(kernel, values, **options):
    architecture = int(sys.argv[1])
    constants = {name: values[name] for name in kernel.arg_names if name in values}
    signature = {name: "constexpr" if name in constants else TYPES[name] for name in kernel.arg_names}
    source = ASTSource(kernel, signature, constants)

    compiled = triton.compile(source, GPUTarget("cuda", architecture, 32), options)
    assert compiled.asm["cubin"]
    assert f".target sm_{architecture}" in compiled.asm["ptx"]


for kernel in (block_stats_kernel, residual_kernel, walk_kernel):
    for sizes, mode in itertools.product(SIZES, MODES):
        # A sampled chain has at least one draft token after the root.
        if "SAMPLED_CHAIN" in mode and sizes["PADDED_NODES"] == 1:
            sizes = {"PADDED_BLOCKS": 1, "PADDED_NODES": 2, "num_blocks": 1}
        build(kernel, sizes | {"BLOCK": 2048} | {flag: flag in mode for flag in FLAGS})
    print(kernel.__name__)

build(divergence_kernel, CONSTANTS | {"BLOCK": 4096, "NUM_BLOCKS": 32}, num_warps=16)
print(divergence_kernel.__name__)
