"""Classic speculative decoding: a small language model drafts token by token."""

from torch import Tensor

from specalign.decoding.batch import Batch
from specalign.decoding.chain_builder import ChainBuilder
from specalign.decoding.draft import Draft
from specalign.decoding.draft_tree import Node, draft_from_trees
from specalign.decoding.proposer import DraftRequest, HostProposer, NewEntries, Proposer
from specalign.decoding.sequence import Sequence
from specalign.decoding.shapes import DraftShape
from specalign.drafters.common.trees import LevelSteps, grow_tree
from specalign.target.model_output import ALL_POSITIONS, NO_POSITIONS
from specalign.target.runner import ModelRunner
from specalign.target.step import Step, chain_step


class DraftModelProposer(Proposer):
    """Drafts with a language model that has a KV cache of its own."""

    keeps_draft_entries = True
    copies_from_text = True
    # A language model's likeliest token is the target's more often than its probability says.
    greedy_calibration = (1.2, 0.5)

    def __init__(self, draft: ModelRunner) -> None:
        self.draft = draft
        self.cache = draft.cache
        self.context_length = draft.context_length
        self.is_recurrent = draft.is_recurrent

        # Asking for the capture compiles the model's layers.
        if draft.capture is None and not draft.has_slot_attention:
            self.capture_unsupported_reason = f"{draft.source.name} keeps its own attention"
        if draft.padding_unsupported_reason:
            self.batch_unsupported_reason = (
                f"{draft.source.name} takes no padded drafts: {draft.padding_unsupported_reason}"
            )
        self.grows_trees = draft.has_slot_attention and draft.tree_unsupported_reason is None
        self.cost_key = (draft.config.to_dict(), draft.placement.linear, draft.layer_path)

    def prefill(self, new: NewEntries) -> None:
        self._logits(new.tokens, new.step(), logits_at=NO_POSITIONS)

    def propose(self, request: DraftRequest) -> Draft:
        new = request.new
        logits = self._logits(new.tokens, new.step(), logits_at=new.last_indices())
        if request.tree_builder:
            return self._draft_tree(request, logits)

        chain = ChainBuilder(request)
        ends = new.ends
        while chain.add(logits[:, 0]):
            step = chain_step(new.slots, ends + (chain.num_drafted - 1), 1)
            logits = self._logits(chain.tokens[-1][:, None], step, logits_at=ALL_POSITIONS)
        return chain.draft()

    def _draft_tree(self, request: DraftRequest, logits: Tensor) -> Draft:
        steps = LevelSteps(request.new)

        def expand(tokens: Tensor, parents: Tensor) -> Tensor:
            return self._logits(tokens, steps.next_level(parents), logits_at=ALL_POSITIONS)

        return grow_tree(request, logits, expand, draft_to_target_ids=None)

    def for_replay(self, texts: list[list[int]]) -> Proposer:
        return _TeacherForcedProposer(self.draft, texts)

    def _logits(self, tokens: Tensor, step: Step, logits_at: slice | Tensor) -> Tensor:
        return self.draft.forward_step(tokens, self.draft.cache, step, logits_at=logits_at).logits


class _TeacherForcedProposer(HostProposer):
    """Reproduces a draft model's greedy acceptance on known answers, with one forward pass for each.

    Up to its first wrong token, a draft has read only the true tokens, and what follows that token is rejected anyway.
    So the predictions from one pass over the true text are accepted exactly as the real drafts would be.
    """

    def __init__(self, draft: ModelRunner, texts: list[list[int]]) -> None:
        self.context_length = draft.context_length
        self._draft = draft
        self._texts = texts
        self._predictions: dict[int, list[int]] = {}  # by slot, and then by position in the text

    def start(self, sequence: Sequence) -> None:
        prompt = sequence.request.prompt
        text = self._texts[sequence.slot][: self.context_length]
        predictions = list(prompt)
        if len(prompt) < len(text):
            logits = self._draft(self._draft.tensor([text[:-1]]), logits_at=slice(len(prompt) - 1, None)).logits[0]
            predictions += logits.argmax(-1).tolist()
        self._predictions[sequence.slot] = predictions

    def draft_on_host(self, batch: Batch, shape: DraftShape) -> Draft:
        chains = []
        for sequence in batch.sequences:
            length = len(sequence.token_ids)
            drafted = self._predictions[sequence.slot][length : length + shape.depth]
            # The text ends at its stop token, but a real draft would still have its full depth.
            tokens = [sequence.token_ids[-1], *drafted, *[0] * (shape.depth - len(drafted))]
            chains.append([Node(token, parent=index - 1) for index, token in enumerate(tokens)])
        return draft_from_trees(chains, batch.size, shape.depth, batch.device)._replace(confidences=None)
