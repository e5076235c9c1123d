"""The inputs that every version of the verification op takes. verify.py holds the rules and the reference."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class VerifyInputs:
    """Holds one sequence's draft tree, the target's logits over it, and the random numbers for verifying it.

    Node 0 is the root: the last token that the sequence already has. A chain is a tree with one child a node.
    """

    # [nodes, vocabulary]: the target's logits for the token that follows each node.
    logits: Tensor
    # [nodes]: each node's token.
    tokens: Tensor
    # [nodes]: each node's parent, or -1 for the root. A parent comes before its children.
    parents: Tensor
    temperature: float = 0.0
    # [nodes, 2] in [0, 1): one number for the acceptance test, and one for sampling a token. None when greedy.
    uniforms: Tensor | None = None
    # [nodes]: the lowest logit that top-k and top-p keep at each node. None if neither is set.
    floors: Tensor | None = None
    # [nodes - 1, vocabulary]: node i + 1 was sampled from row i, at `temperature`. Only a sampled chain has these.
    draft_logits: Tensor | None = None
    # Verify a sampled chain by block verification, and not by token verification.
    is_blockwise: bool = False
