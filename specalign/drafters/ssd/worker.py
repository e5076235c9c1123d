"""The draft's own process. It answers its parent, and prepares outcomes until it is asked again."""

import time
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path

import torch
from transformers.utils.logging import disable_progress_bar

from specalign.decoding.sampling import Sampler
from specalign.drafters.method import DraftModelMethod
from specalign.drafters.ssd.outcomes import OutcomeCache
from specalign.target.loading import Placement
from specalign.target.source import ModelSource
from specalign.utils.errors import UserError, require


@dataclass(frozen=True)
class WorkerConfig:
    method: DraftModelMethod
    folder: Path
    target: ModelSource
    vocab_size: int
    placement: Placement
    num_threads: int
    depth: int
    num_outcomes: int
    damping: float


def _load(setup: WorkerConfig) -> OutcomeCache:
    torch.set_num_threads(setup.num_threads)
    draft = setup.method.load_draft_model(setup.folder, setup.target, setup.vocab_size, setup.placement)
    require(
        draft.tree_unsupported_reason is None,
        f"{draft.source.name} cannot draft for SSD: {draft.tree_unsupported_reason}.",
    )
    return OutcomeCache(draft, setup.depth, setup.num_outcomes, setup.damping)


def serve(parent: Connection) -> None:
    """Each message is a number, a verb and its arguments. The reply repeats the number."""
    number, _, setup = parent.recv()
    try:
        outcomes = _load(setup)
    except UserError as error:
        return parent.send((number, str(error)))
    parent.send((number, None))
    with torch.inference_mode():
        while True:
            number, verb, *arguments = parent.recv()
            if verb == "start":
                prompt, sampling, seed = arguments
                outcomes.start(prompt, Sampler(sampling, setup.placement.device, seed))
                parent.send((number, None))
                continue
            started = time.perf_counter()
            (tokens, logits), is_hit = outcomes.answer(*arguments)
            array = None if logits is None else logits.float().cpu().numpy()
            parent.send((number, (tokens, array, is_hit, time.perf_counter() - started)))
            outcomes.prepare()


def main(descriptor: str) -> None:
    disable_progress_bar()
    with suppress(EOFError, ConnectionError):
        serve(Connection(int(descriptor)))
