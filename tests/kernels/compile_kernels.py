"""Compiles every variant of the Triton kernels for one NVIDIA architecture, with no GPU."""

import itertools
import sys

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from specalign.kernels.divergence_triton import CONSTANTS, divergence_kernel
from specalign.kernels.loss import Loss
from specalign.kernels.verify_triton import block_stats_kernel, residual_kernel, walk_kernel

TYPES = {"inverse_temperature": "fp32"}
TYPES |= dict.fromkeys(["logits", "draft_logits", "floors"], "*bf16")
TYPES |= dict.fromkeys(["peaks", "masses", "residuals", "uniforms"], "*fp32")
TYPES |= dict.fromkeys(["tokens", "parents", "verdict"], "*i64")
TYPES |= dict.fromkeys(["num_nodes", "vocab", "num_blocks"], "i32")

# Triton turns an integer argument of 1 into a constant, as with plain decoding or a small vocabulary.
SIZES = [{"BLOCKS": 64, "NODES": 8}, {"BLOCKS": 1, "NODES": 1, "num_nodes": 1, "num_blocks": 1}]
FLAGS = ("GREEDY", "TRUNCATED", "RATIO_TEST", "BLOCKWISE")
MODES = [(), ("GREEDY",), ("TRUNCATED",), ("RATIO_TEST",), ("RATIO_TEST", "BLOCKWISE"), FLAGS[1:3], FLAGS[1:]]

TYPES |= dict.fromkeys(["student", "teacher", "gradient"], "*bf16")
TYPES |= dict.fromkeys(["offsets", "coverage", "weights", "losses", "overlaps"], "*fp32")
TYPES |= dict.fromkeys(Loss._fields, "fp32") | {"labels": "*i64", "ranks": "*i64"}


def build(kernel, values, **options):
    constants = {name: values[name] for name in kernel.arg_names if name in values}
    signature = {name: "constexpr" if name in constants else TYPES[name] for name in kernel.arg_names}
    source, target = ASTSource(kernel, signature, constants), GPUTarget("cuda", int(sys.argv[1]), 32)
    compiled = triton.compile(source, target, options)
    assert compiled.asm["cubin"] and f".target sm_{sys.argv[1]}" in compiled.asm["ptx"]


for kernel in (block_stats_kernel, residual_kernel, walk_kernel):
    for sizes, mode in itertools.product(SIZES, MODES):
        if "RATIO_TEST" in mode and sizes["NODES"] == 1:
            sizes = {"BLOCKS": 1, "NODES": 2, "num_blocks": 1}
        build(kernel, sizes | {"BLOCK": 2048} | {flag: flag in mode for flag in FLAGS})
    print(kernel.__name__)
build(divergence_kernel, CONSTANTS | {"BLOCK": 4096, "NUM_BLOCKS": 32}, num_warps=16)
print(divergence_kernel.__name__)
