"""The inputs that every version of the verification op takes. verify.py holds the rules and the reference."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class VerifyInputs:
    """Holds a batch of draft trees, the target's logits over them, and the random numbers for verifying them.

    Node 0 is the root: the last token that the sequence already has. A chain is a tree with one child a node.

    Any other node whose parent is -1 is padding. It is never accepted, and neither is a descendant of it. Its token,
    its logits and its row of the tree mask may hold anything. In a chain, the padding comes last.
    """

    # [batch, nodes, vocabulary]: the target's logits for the token that follows each node.
    logits: Tensor
    # int64 [batch, nodes]: each node's token.
    tokens: Tensor
    # int64 [batch, nodes]: each node's parent, or -1 for the root and for padding. A parent comes before its children.
    parents: Tensor
    # bool [batch, nodes, nodes]: row i marks node i and its ancestors. None if every draft is a chain.
    tree_mask: Tensor | None = None
    temperature: float = 0.0
    # [batch, nodes, 2] in [0, 1): one number for the acceptance test, and one for sampling a token. None when greedy.
    uniforms: Tensor | None = None
    # [batch, nodes]: the lowest logit that top-k and top-p keep at each node. None if neither is set.
    floors: Tensor | None = None
    # [batch, nodes - 1, vocabulary]: node i + 1 was sampled from row i, at `temperature`. Only sampled chains have it.
    draft_logits: Tensor | None = None
    # Verify sampled chains by block verification, and not by token verification.
    is_blockwise: bool = False
