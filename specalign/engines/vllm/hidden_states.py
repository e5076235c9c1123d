"""Gets the target's hidden states from vLLM, and checks them against vLLM's own log-probabilities.

The server writes each request's states to a safetensors file, and names that file in its reply. It holds a lock on
the name plus `.lock` until the file is complete. The reader deletes both.
"""

import logging
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from specalign.data.example import Example
from specalign.data.hidden_state_source import HiddenStateSource
from specalign.data.layout import BatchLayout, Rows
from specalign.data.prefetch import Prefetcher
from specalign.engines.completions import MALFORMED_REPLY_ERRORS
from specalign.engines.settings import VllmSettings
from specalign.engines.vllm.service import Endpoint, extraction_flags, vllm_layer_ids
from specalign.target.hidden_states import FINAL_LAYER_ID, HiddenStates
from specalign.target.layerless import LayerlessTarget
from specalign.target.source import ModelSource
from specalign.utils.errors import UserError, first_line, require
from specalign.utils.locks import Lock

log = logging.getLogger(__name__)

NUM_CHECKED_TEXTS = 4
_NUM_CHECKED_TOKENS = 16  # after each text; vLLM gives at most 20 by default
# The mean difference in log-probability that rounding explains, by the size of the smaller dtype.
_MAX_MEAN_DIFFERENCE = {2: 0.25, 4: 0.01}


class WrongLayers(UserError):
    """The server does not give the layers that are needed. The message has the flags that make it give them."""


class HiddenStateClient:
    """Requests hidden states from one server, on any thread. The final layer's come before the final norm."""

    def __init__(self, endpoint: Endpoint, settings: VllmSettings, source: ModelSource) -> None:
        self.endpoint = endpoint
        self.dtype: torch.dtype | None = None  # the server's, once it has given any states
        self._source = source
        self._connection = endpoint.connect(settings.timeout_seconds, settings.concurrency)

    def request(self, input_ids: list[int], layer_ids: Sequence[int]) -> HiddenStates:
        """Returns the states [tokens, width] of each layer, on the CPU."""
        return self.read_reply(self._send(input_ids), input_ids, layer_ids)

    def request_with_log_probabilities(
        self, input_ids: list[int], layer_ids: Sequence[int]
    ) -> tuple[HiddenStates, dict[int, float]]:
        """Also returns the server's log-probabilities of the likeliest next tokens, by their ids."""
        reply = self._send(input_ids, logprobs=_NUM_CHECKED_TOKENS, return_tokens_as_token_ids=True)
        hidden_states = self.read_reply(reply, input_ids, layer_ids)
        try:
            likeliest = reply["choices"][0]["logprobs"]["top_logprobs"][0]
            return hidden_states, {int(name.removeprefix("token_id:")): value for name, value in likeliest.items()}
        except (*MALFORMED_REPLY_ERRORS, ValueError) as error:
            raise UserError(f"{self.endpoint.url} gave no log-probabilities. Upgrade vLLM.") from error

    def read_reply(self, reply: Any, input_ids: list[int], layer_ids: Sequence[int]) -> HiddenStates:
        """Reads and deletes the file that a reply names, after checking that it holds the states of `input_ids`."""
        url = self.endpoint.url
        with _states_file(reply) as path:
            if path is None:
                raise self._wrong_layers_error("gives no hidden states", layer_ids)
            try:
                tensors = load_file(path)
                token_ids = tensors["token_ids"].tolist()
                states = tensors["hidden_states"]  # [tokens, layers, width]
            except (OSError, KeyError, SafetensorError) as error:
                raise UserError(
                    f"Cannot read the hidden states that {url} wrote to {path}: {first_line(error)}\n"
                    "That folder must have room (vllm.scratch), and every rank must see it under the same name."
                ) from error

        require(token_ids[: len(input_ids)] == input_ids, f"{url} gave the hidden states of other tokens.")
        self.dtype = states.dtype
        served_ids = self.endpoint.layer_ids
        if states.shape[1] != len(served_ids) or not self.endpoint.gives(layer_ids):
            raise self._wrong_layers_error(f"gives {states.shape[1]} layer(s), and not those needed", layer_ids)
        return {layer_id: states[: len(input_ids), served_ids.index(layer_id)] for layer_id in layer_ids}

    def _wrong_layers_error(self, problem: str, layer_ids: Sequence[int]) -> WrongLayers:
        all_ids = list({*self.endpoint.layer_ids, *layer_ids})
        flags = shlex.join(extraction_flags(self._source, all_ids, "FOLDER"))
        setting = f"vllm.layer_ids={vllm_layer_ids(self._source, all_ids)}".replace(" ", "")
        return WrongLayers(
            f"{self.endpoint.url} {problem}. Start it with these flags, where FOLDER is one that every rank sees:\n"
            f"  {flags}\nThen give {shlex.quote(setting)}, with any further layers that it extracts."
        )

    def _send(self, input_ids: list[int], **options: Any) -> Any:
        request = {"model": self.endpoint.model, "prompt": input_ids, "max_tokens": 1, "temperature": 0.0}
        return self._connection.json("v1/completions", request | options)


class VllmHiddenStates(HiddenStateSource):
    """Gets a batch's states from vLLM, with one request for each example. So packed examples never see each other."""

    def __init__(self, client: HiddenStateClient, target: LayerlessTarget, concurrency: int) -> None:
        self._client = client
        self._target = target
        self.device = target.head.device
        self.dtype = target.head.placement.dtype
        self._prefetcher = Prefetcher(self._request, self.device, self.dtype, concurrency)

    def prefetch(self, rows: Rows, layer_ids: Sequence[int]) -> None:
        self._prefetcher.start(rows, layer_ids)

    def wait(self, rows: Rows, layer_ids: Sequence[int]) -> None:
        with self._client.endpoint.explaining_failure():
            self._prefetcher.wait(rows, layer_ids)

    def read(self, layout: BatchLayout, layer_ids: Sequence[int]) -> HiddenStates:
        with self._client.endpoint.explaining_failure():
            hidden_states, _ = self._prefetcher.take(layout.rows, layer_ids)
        return with_final_norm(hidden_states, self._target)

    def close(self) -> None:
        self._prefetcher.close()

    def _request(self, example: Example, layer_ids: Sequence[int]) -> HiddenStates:
        return self._client.request(example.input_ids[:-1], layer_ids)


def with_final_norm(hidden_states: HiddenStates, target: LayerlessTarget) -> HiddenStates:
    """Turns states as vLLM gives them into states as a drafter and the LM head read them."""
    if FINAL_LAYER_ID not in hidden_states:
        return hidden_states
    return hidden_states | {FINAL_LAYER_ID: target.final_states(hidden_states[FINAL_LAYER_ID])}


def discard_states(reply: Any) -> None:
    """Deletes the file of states that a reply names, if it names one."""
    with _states_file(reply):
        pass


@torch.no_grad()
def check_hidden_states(
    client: HiddenStateClient, target: LayerlessTarget, texts: Sequence[list[int]], layer_ids: Sequence[int]
) -> None:
    """Raises `UserError` unless the server gives these layers, and the last gives its own logits under our head.

    A wrong layer, norm, head or model would train a useless drafter, with a loss that still falls.
    """
    differences = []
    item_size = target.head.placement.dtype.itemsize
    for input_ids in texts:
        hidden_states, expected = client.request_with_log_probabilities(input_ids, layer_ids)
        states = hidden_states[FINAL_LAYER_ID][-1:]
        require(
            states.shape[-1] == target.head.hidden_size and max(expected) < target.head.vocab_size,
            f"{client.endpoint.url} serves a model of another width or vocabulary than {target.head.source.name}.",
        )
        log_probabilities = target.head.logits(target.final_states(states))[0].float().log_softmax(-1).cpu()
        differences.append(log_probabilities[list(expected)] - torch.tensor(list(expected.values())))
        item_size = min(item_size, states.dtype.itemsize)

    mean_difference = float(torch.cat(differences).abs().mean())
    require(
        mean_difference <= _MAX_MEAN_DIFFERENCE[item_size],
        f"The hidden states from {client.endpoint.url} do not give its own log-probabilities under the final norm and "
        f"LM head of {target.head.source.name}: they are off by {mean_difference:.2g} on average. It must serve that "
        f"very model, with an unquantised head, and its last extracted layer must be "
        f"{target.head.config.num_hidden_layers}.",
    )
    log.info(
        "vLLM's hidden states give its own log-probabilities, to %.1g on average after %d rows.",
        mean_difference,
        len(texts),
    )


@contextmanager
def _states_file(reply: Any) -> Iterator[Path | None]:
    """Waits for the file that a reply names, if it names one, and deletes it after the block."""
    parameters = reply.get("kv_transfer_params") if isinstance(reply, dict) else None
    name = parameters.get("hidden_states_path") if isinstance(parameters, dict) else None
    if not name:
        yield None
        return

    path = Path(name)
    lock = Lock(path.with_name(f"{path.name}.lock"))
    # The server chooses the name, so only a file with the lock that vLLM makes beside it is ever deleted.
    if path.suffix != ".safetensors" or not lock.path.exists():
        yield path
        return

    try:
        lock.acquire(write=False, wait=True)
        yield path
    finally:
        lock.release()
        path.unlink(missing_ok=True)
        lock.path.unlink(missing_ok=True)
