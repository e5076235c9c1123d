"""Provides the ranks with the vLLM that runs the target: one server on each node, or the one at `vllm.url`."""

import json
import logging
import os
import shlex
import shutil
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from enum import Enum
from pathlib import Path

import torch

from specalign.distributed.process_group import ProcessGroup
from specalign.engines.aux_states import IN_VLLM
from specalign.engines.connection import Connection
from specalign.engines.settings import VllmSettings
from specalign.engines.vllm.gpus import NodeGpus, ServerGpus, choose_server_gpus, parse_flags
from specalign.engines.vllm.process import VllmProcess, is_healthy, quote_log
from specalign.engines.vllm.scratch import ScratchFolder
from specalign.target.hidden_states import FINAL_LAYER_ID
from specalign.target.placement import Placement
from specalign.target.sizes import weight_bytes
from specalign.target.source import ModelSource
from specalign.utils.concurrency import usable_cores
from specalign.utils.errors import UserError, require

log = logging.getLogger(__name__)

_RETRIES = 2  # a server may close an idle connection just as it is used again
_BACKOFF_SECONDS = 0.5


class Purpose(Enum):
    """Says what a server is for, which decides the GPUs that it gets."""

    ANSWER = "to answer"
    TRAIN = "for hidden states"
    MEASURE = "to be measured"


@dataclass(frozen=True)
class Endpoint:
    """Tells a rank how to use its server."""

    url: str
    key: str | None  # None stands for the user's, from the environment
    model: str
    max_tokens: int | None  # of a prompt and its answer
    # The layers whose states it gives, in its order. FINAL_LAYER_ID comes last, and its states lack the final norm.
    layer_ids: list[int]
    log_file: Path | None = None  # None for the user's server
    share: slice | None = None  # of the prompts to answer; only one rank of each server has one
    retries: int = _RETRIES

    def gives(self, layer_ids: Sequence[int]) -> bool:
        return set(layer_ids) <= set(self.layer_ids)

    def connect(self, timeout_seconds: float, concurrency: int) -> Connection:
        return Connection(self.url, timeout_seconds, self.retries, _BACKOFF_SECONDS, concurrency, self.key)

    @contextmanager
    def explaining_failure(self) -> Iterator[None]:
        """Reports a dead server as such, and not as the first request that it failed."""
        try:
            yield
        except UserError as error:
            if is_healthy(self.url, self.key):
                raise
            cause = quote_log(self.log_file) if self.log_file else f"It was at {self.url}."
            raise UserError(
                f"vLLM has stopped. {cause}\nFinished work is kept, and the same command resumes."
            ) from error


class VllmService:
    """Keeps at most one server running on each node. The node's first rank starts and stops it."""

    def __init__(
        self,
        settings: VllmSettings,
        source: ModelSource,
        placement: Placement,
        process_group: ProcessGroup,
        log_folder: Path,
    ) -> None:
        self._settings = settings
        self._source = source
        self._placement = placement
        self._process_group = process_group
        self._log_folder = log_folder

        self.start_seconds: list[float] = []  # of each server that this rank has started
        self._cores: set[int] = set()  # of all the node's ranks
        self._process: VllmProcess | None = None
        self._reusable: tuple[ServerGpus, Endpoint] | None = None

    @property
    def description(self) -> str:
        """The flags that every measured server gets, besides its drafter's."""
        return shlex.join(self._common_flags(self._choose_gpus(Purpose.MEASURE)))

    @property
    def quantisation(self) -> str:
        """Says how `vllm.args` changes the target's numbers."""
        given = parse_flags(self._settings.flags)
        return f"--quantization {given.quantization or 'unset'} --kv-cache-dtype {given.kv_cache_dtype or 'auto'}"

    def check(self, will_train: bool, needs_states: bool) -> None:
        """Raises `UserError` for what would stop a server from starting. Every rank must call it, before any starts."""
        require(
            not self._source.adapter,
            f"{self._source.name} is an adapter, and vLLM gives no hidden states through one. Merge it into its base, "
            "or set target.engine=transformers.",
        )
        if self._settings.url:
            self._user_endpoint(layer_ids=())
            return

        program = self._settings.program[0]
        require(
            shutil.which(program),
            f"target.engine=vllm needs vLLM, and {program} is not a program here. Install it, in any environment, and "
            "give its path as vllm.command. Or give a running server as vllm.url.",
        )
        require(
            not needs_states or parse_flags(self._settings.flags).pipeline == 1,
            "vLLM gives no hidden states under pipeline parallelism. Use tensor parallelism in vllm.args.",
        )
        self._choose_gpus(Purpose.TRAIN if will_train else Purpose.ANSWER)

        # SLURM binds each rank to cores of its own, and the server's many processes would all inherit one rank's.
        host = socket.gethostname()
        cores_by_rank = self._process_group.gather((host, usable_cores()))
        self._cores = {core for name, cores in cores_by_rank if name == host for core in cores}

    def provide(self, purpose: Purpose, layer_ids: Sequence[int], num_tokens: int) -> Endpoint:
        """Returns this rank's server, and first starts it unless a suitable one runs. Every rank must call it.

        It should give the states of `layer_ids`, and must take `num_tokens` tokens in a request.
        """
        process_group = self._process_group
        if self._settings.url:
            endpoint = process_group.on_main(lambda: self._user_endpoint(layer_ids))
            endpoint = replace(endpoint, share=slice(None) if process_group.is_main else None)
        else:
            process_group.barrier()  # every rank is done with the server that may be replaced
            endpoint = self._share_with_node(purpose, layer_ids)

        _require_context(endpoint, num_tokens)
        return endpoint

    @contextmanager
    def serving(self, flags: Sequence[str], layer_ids: Sequence[int], num_tokens: int) -> Iterator[Endpoint]:
        """Runs one replica with further flags, such as a drafter's, for this rank alone."""
        try:
            endpoint = self._start(Purpose.MEASURE, self._choose_gpus(Purpose.MEASURE), layer_ids, flags)
            _require_context(endpoint, num_tokens)
            with endpoint.explaining_failure():
                yield endpoint
        finally:
            self.stop()

    def stop(self) -> None:
        if self._process:
            self._process.stop()
        self._process = None
        self._reusable = None

    def _share_with_node(self, purpose: Purpose, layer_ids: Sequence[int]) -> Endpoint:
        """Has each node's first rank provide its server. A failure on any node is raised on every rank."""
        host = socket.gethostname()
        is_first = self._process_group.local_rank == 0

        outcome: Endpoint | UserError | None = None
        if is_first:
            try:
                outcome = self._reuse_or_start(purpose, layer_ids)
            except UserError as error:
                outcome = error

        outcomes = self._process_group.gather((host, outcome))
        for _, failure in outcomes:
            if isinstance(failure, UserError):
                raise failure

        endpoints = [(name, endpoint) for name, endpoint in outcomes if isinstance(endpoint, Endpoint)]
        if isinstance(outcome, Endpoint):
            return replace(outcome, share=slice(endpoints.index((host, outcome)), None, len(endpoints)))
        return next(endpoint for name, endpoint in endpoints if name == host)

    def _reuse_or_start(self, purpose: Purpose, layer_ids: Sequence[int]) -> Endpoint:
        gpus = self._choose_gpus(purpose)
        if self._reusable:
            running_gpus, endpoint = self._reusable
            if running_gpus == gpus and endpoint.gives(layer_ids):
                return endpoint

        endpoint = self._start(purpose, gpus, layer_ids, flags=())
        self._reusable = (gpus, endpoint)
        return endpoint

    def _start(self, purpose: Purpose, gpus: ServerGpus, layer_ids: Sequence[int], flags: Sequence[str]) -> Endpoint:
        self.stop()
        scratch = ScratchFolder(self._settings.scratch)
        ordered_ids = _in_server_order(layer_ids)
        if ordered_ids:
            flags = [*flags, *extraction_flags(self._source, ordered_ids, str(scratch.path))]

        # The folder, and not the Hub id, so that the server has the very weights that the head is read from.
        arguments = [*self._settings.program, "serve", str(self._source.folder), *flags, *self._common_flags(gpus)]

        log_file = self._log_folder / f"{time.strftime('%Y%m%d-%H%M%S')}-{socket.gethostname()}-{os.getpid()}.log"
        log.info("Starting vLLM %s, on %s. Its log is %s.", purpose.value, gpus, log_file)
        variables = {"CUDA_VISIBLE_DEVICES": ",".join(gpus.names)} if gpus.names else {}
        started = time.perf_counter()
        self._process = VllmProcess(arguments, variables, scratch, log_file, self._cores)
        self._process.wait_until_ready(60 * self._settings.startup_minutes)
        self.start_seconds.append(time.perf_counter() - started)

        endpoint = self._describe(self._process.url, self._process.key, ordered_ids)
        return replace(endpoint, log_file=log_file)

    def _common_flags(self, gpus: ServerGpus) -> list[str]:
        """Returns our defaults, where `vllm.args` has no such flag, and then `vllm.args`."""
        defaults = {"--dtype": str(self._placement.dtype).removeprefix("torch."), "--max-model-len": "auto"}
        flags = []
        for name, value in (defaults | gpus.flags).items():
            if name not in self._settings.flag_names:
                flags += [name, value]
        if self._source.trust_remote_code:
            flags.append("--trust-remote-code")
        return flags + self._settings.flags

    def _choose_gpus(self, purpose: Purpose) -> ServerGpus:
        device = self._placement.device
        if device.type != "cuda":
            return ServerGpus()

        num_gpus = torch.cuda.device_count()
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        num_ranks = self._process_group.local_size
        node = NodeGpus(
            names=visible.split(",")[:num_gpus] if visible else [str(index) for index in range(num_gpus)],
            memory_bytes=torch.cuda.get_device_properties(device).total_memory,
            used_by_ranks=range(num_ranks) if num_ranks > 1 else [device.index],
        )
        return choose_server_gpus(
            node,
            weight_bytes(self._source, self._placement.dtype),
            self._settings.flags,
            ranks_train=purpose is Purpose.TRAIN,
            replicate=purpose is not Purpose.MEASURE,
        )

    def _user_endpoint(self, layer_ids: Sequence[int]) -> Endpoint:
        """Describes the server at `vllm.url`. Unless `vllm.layer_ids` is set, it is taken to give the wanted layers."""
        if self._settings.layer_ids is not None:
            depth = self._source.text_config.num_hidden_layers
            layer_ids = [FINAL_LAYER_ID if layer_id == depth else layer_id for layer_id in self._settings.layer_ids]
        return self._describe(str(self._settings.url), None, _in_server_order(layer_ids))

    def _describe(self, url: str, key: str | None, layer_ids: list[int]) -> Endpoint:
        connection = Connection(url, self._settings.timeout_seconds, key=key)
        # A server also lists its LoRA adapters, each with its parent.
        models = [model for model in connection.models() if not model.get("parent")]
        require(models and models[0].get("owned_by") == "vllm", f"{url} is not vLLM itself.")
        return Endpoint(connection.url, key, models[0]["id"], models[0].get("max_model_len"), layer_ids)


def extraction_flags(source: ModelSource, layer_ids: Sequence[int], folder: str) -> list[str]:
    """Returns the flags with which vLLM writes each request's hidden states to a file in `folder`."""
    speculative_config = {
        "method": "extract_hidden_states",
        "num_speculative_tokens": 1,
        "draft_model_config": {"hf_config": {"eagle_aux_hidden_state_layer_ids": vllm_layer_ids(source, layer_ids)}},
    }
    transfer_config = {
        "kv_connector": "ExampleHiddenStatesConnector",
        "kv_role": "kv_producer",
        "kv_connector_extra_config": {"shared_storage_path": folder},
    }
    flags = [
        "--speculative-config",
        json.dumps(speculative_config),
        "--kv-transfer-config",
        json.dumps(transfer_config),
    ]
    return [*flags, *IN_VLLM.flags_for(source.text_config.model_type)]


def vllm_layer_ids(source: ModelSource, layer_ids: Sequence[int]) -> list[int]:
    """Returns the ids in vLLM's numbering, where the target's depth stands for the output of its last layer."""
    depth = source.text_config.num_hidden_layers
    return sorted(depth if layer_id == FINAL_LAYER_ID else layer_id for layer_id in layer_ids)


def _in_server_order(layer_ids: Sequence[int]) -> list[int]:
    return sorted(set(layer_ids), key=lambda layer_id: (layer_id == FINAL_LAYER_ID, layer_id))


def _require_context(endpoint: Endpoint, num_tokens: int) -> None:
    require(
        num_tokens <= (endpoint.max_tokens or num_tokens),
        f"vLLM takes {endpoint.max_tokens} tokens in a request, and this run needs {num_tokens}. Raise its "
        "--max-model-len or its memory, or lower generate.max_new_tokens, train.max_length or eval.max_new_tokens.",
    )
