"""Divides a node's GPUs between the vLLM server and the ranks, and chooses how the server spreads over its own."""

import argparse
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from specalign.utils.errors import UserError, require

_MAX_WEIGHT_SHARE = 0.6  # of a GPU that the weights may take, so that the KV cache has room
# On a GPU that it shares with a rank, the server takes its weights and this share more, up to the second share in all.
_SHARED_CACHE_SHARE = 0.15
_MAX_SHARED_SHARE = 0.8
# On the GPU of a rank that does not train, the server leaves room for that rank's context and the target's head.
_SHARE_BESIDE_IDLE_RANK = 0.85


@dataclass(frozen=True)
class NodeGpus:
    """Describes the GPUs that a rank can see."""

    names: Sequence[str]  # as CUDA_VISIBLE_DEVICES spells them
    memory_bytes: float  # of one
    used_by_ranks: Collection[int]  # indices into `names`


@dataclass(frozen=True)
class ServerGpus:
    """Says which GPUs the server gets. With none, it runs wherever it finds itself."""

    names: list[str] = field(default_factory=list)
    flags: dict[str, str] = field(default_factory=dict)
    is_shared: bool = False  # with ranks that train

    def __str__(self) -> str:
        if not self.names:
            return "this node"
        sharing = ", which it shares with training" if self.is_shared else ""
        return f"GPU(s) {', '.join(self.names)}{sharing}"


def choose_server_gpus(
    node: NodeGpus, weight_bytes: float, user_flags: Sequence[str], *, ranks_train: bool, replicate: bool
) -> ServerGpus:
    """Gives the server the GPUs that no rank trains on or, if there are none, a share of every GPU.

    Unless the user's flags say otherwise, one replica takes the fewest GPUs that hold the weights, by tensor
    parallelism. With `replicate`, data parallelism then fills the rest.
    """
    spare = [name for index, name in enumerate(node.names) if not (ranks_train and index in node.used_by_ranks)]
    names = spare or list(node.names)
    given = parse_flags(user_flags)

    tensor_parallel = given.tensor or 1
    if not given.tensor:
        fitting_bytes = _MAX_WEIGHT_SHARE * node.memory_bytes * given.pipeline
        while weight_bytes > tensor_parallel * fitting_bytes and 2 * tensor_parallel * given.pipeline <= len(names):
            tensor_parallel *= 2
    per_replica = tensor_parallel * given.pipeline
    data_parallel = given.data or (max(1, len(names) // per_replica) if replicate and spare else 1)

    num_needed = per_replica * data_parallel
    require(
        num_needed <= len(names),
        f"vllm.args asks for {num_needed} GPUs, and vLLM has {len(names)} of this node's {len(node.names)}. Each rank "
        "that trains takes one, so start fewer ranks on a node.",
    )

    # Expert parallelism divides nearly all the weights over the data-parallel ranks too.
    weight_share = weight_bytes / (num_needed if given.divides_experts else per_replica) / node.memory_bytes
    require(
        weight_share < (1 if spare else _MAX_SHARED_SHARE) or given.quantization or given.cpu_offload_gb,
        f"The target's {weight_bytes / 1e9:.0f} GB do not fit the {per_replica} GPU(s) that a vLLM replica can have "
        f"here, of this node's {len(node.names)}. Start fewer ranks on a node, or give --quantization in vllm.args.",
    )

    flags = {}
    if not given.tensor:
        flags["--tensor-parallel-size"] = str(tensor_parallel)
    if not given.data and data_parallel > 1:
        flags["--data-parallel-size"] = str(data_parallel)
    if not spare:
        flags["--gpu-memory-utilization"] = f"{min(weight_share + _SHARED_CACHE_SHARE, _MAX_SHARED_SHARE):.2f}"
    elif not ranks_train:
        flags["--gpu-memory-utilization"] = str(_SHARE_BESIDE_IDLE_RANK)
    return ServerGpus(names[:num_needed], flags, is_shared=not spare)


def parse_flags(flags: Sequence[str]) -> argparse.Namespace:
    """Reads those of vLLM's flags that decide its GPUs or change its numbers."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("--tensor-parallel-size", "--tensor_parallel_size", "-tp", dest="tensor", type=int)
    parser.add_argument("--data-parallel-size", "--data_parallel_size", "-dp", dest="data", type=int)
    parser.add_argument("--pipeline-parallel-size", "--pipeline_parallel_size", "-pp", dest="pipeline", type=int)
    parser.add_argument("--enable-expert-parallel", "-ep", dest="divides_experts", action="store_true")
    parser.add_argument("--quantization", "-q")
    parser.add_argument("--kv-cache-dtype", "--kv_cache_dtype")
    parser.add_argument("--cpu-offload-gb", "--cpu_offload_gb")
    parser.set_defaults(pipeline=1)
    try:
        return parser.parse_known_args(flags)[0]
    except argparse.ArgumentError as error:
        raise UserError(f"vllm.args: {error}") from None
