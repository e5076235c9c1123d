"""The program of the SSD worker: it answers the decoder's commands, and prepares drafts between them."""

import time
from contextlib import suppress
from multiprocessing.connection import Connection

import torch
from transformers.utils.logging import disable_progress_bar

from specalign.drafters.ssd.messages import Done, DraftReply, Envelope, GetDraft, LoadFailed, LoadModel, StartSequence
from specalign.drafters.ssd.outcomes import OutcomeCache
from specalign.utils.errors import UserError, require


def main(descriptor: str) -> None:
    """Serves the pipe with this file descriptor, until the decoder's process closes it."""
    disable_progress_bar()
    with suppress(EOFError, ConnectionError):
        _serve(Connection(int(descriptor)))


def _serve(pipe: Connection) -> None:
    envelope = pipe.recv()
    load_command: LoadModel = envelope.message
    try:
        outcome_cache = _load(load_command)
    except UserError as error:
        pipe.send(Envelope(envelope.number, LoadFailed(str(error))))
        return
    pipe.send(Envelope(envelope.number, Done()))

    with torch.inference_mode():
        while True:
            envelope = pipe.recv()
            command = envelope.message

            if isinstance(command, StartSequence):
                outcome_cache.start(command.prompt, command.sampling, command.seed)
                pipe.send(Envelope(envelope.number, Done()))
            else:
                pipe.send(Envelope(envelope.number, _get_draft(outcome_cache, command)))
                # This runs while the target verifies the draft that was just sent.
                outcome_cache.prepare()


def _load(command: LoadModel) -> OutcomeCache:
    torch.set_num_threads(command.num_threads)
    draft = command.method.load_draft_model(command.folder, command.target, command.vocab_size, command.placement)

    # The drafts for all outcomes are made in one batch, under a tree mask.
    require(
        draft.tree_unsupported_reason is None,
        f"{draft.source.name} cannot draft for SSD: {draft.tree_unsupported_reason}.",
    )
    return OutcomeCache(draft, depth=command.depth, num_outcomes=command.num_outcomes, damping=command.damping)


def _get_draft(outcome_cache: OutcomeCache, command: GetDraft) -> DraftReply:
    started = time.perf_counter()
    chain = outcome_cache.next_draft(command.new_tokens, command.depth)
    logits = None if chain.logits is None else chain.logits.float().cpu().numpy()
    return DraftReply(chain.tokens, logits, is_hit=chain.is_hit, seconds=time.perf_counter() - started)
