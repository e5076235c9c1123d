"""Has the target continue open user turns, wherever it runs: in this process, in vLLM or on a server."""

from collections.abc import Sequence

from specalign.decoding.generate import generate_plain
from specalign.decoding.request import Request
from specalign.engines.completions import CompletionClient
from specalign.engines.vllm.hidden_states import discard_states
from specalign.engines.vllm.service import Purpose
from specalign.generation.batch_size import split_by_batch_size
from specalign.generation.vllm import endpoint_settings
from specalign.target.chat import through_first_stop
from specalign.workspace.run import Run


def complete(run: Run, requests: Sequence[Request], layer_ids: Sequence[int]) -> list[list[int]]:
    """Returns the new tokens of each request, on every rank. All requests must sample and stop alike.

    A vLLM is started with `layer_ids`, so that it need not start again to answer the prompts.
    """
    process_group = run.process_group
    indexed = list(enumerate(requests))
    sampling = requests[0].sampling

    if run.config.generate.server.url:
        own = {}
        if process_group.is_main:
            own = _on_server(CompletionClient(run.config.generate.server, run.source, sampling), indexed)
    elif run.config.target.runs_in_vllm:
        num_tokens = max(len(request.prompt) + request.max_new_tokens for request in requests)
        endpoint = run.vllm.provide(Purpose.ANSWER, layer_ids, num_tokens)
        with endpoint.explaining_failure():
            client = CompletionClient(endpoint_settings(run, endpoint), run.source, sampling, endpoint.key)
            own = _on_server(client, indexed[endpoint.share or slice(0)])
    else:
        own = _locally(run, indexed[process_group.rank :: process_group.size])

    by_index = {index: token_ids for share in process_group.gather(own) for index, token_ids in share.items()}
    return [by_index[index] for index in range(len(requests))]


def _locally(run: Run, indexed: list[tuple[int, Request]]) -> dict[int, list[int]]:
    target = run.target
    indexed = sorted(indexed, key=lambda pair: -len(pair[1].prompt))
    requests = [request for _, request in indexed]

    outputs = {}
    with target.independent_passes():
        for positions, size_that_fits in split_by_batch_size(target, requests):
            part = requests[positions.start : positions.stop]
            for position, output in generate_plain(target, part, run.config.generate.batch_size or size_that_fits):
                outputs[indexed[positions[position]][0]] = output.token_ids
    return outputs


def _on_server(client: CompletionClient, indexed: list[tuple[int, Request]]) -> dict[int, list[int]]:
    def request_one(pair: tuple[int, Request]) -> tuple[int, list[int]]:
        index, request = pair
        stop_ids = sorted(request.stop_ids)
        reply = client.send(request.prompt, request.max_new_tokens, request.seed or 0, stop_token_ids=stop_ids)
        discard_states(reply)
        token_ids, _ = client.read_answer(reply, request.prompt, request.max_new_tokens)
        return index, through_first_stop(token_ids, stop_ids)

    return dict(client.answer_all(indexed, request_one))
