"""Re-exports what has moved to other modules."""

from specalign.decoding.chain_builder import ChainBuilder  # noqa: F401  MOVED
from specalign.decoding.device_draft import Draft, tree_depth  # noqa: F401  MOVED
from specalign.decoding.proposer import DraftRequest, ExpansionPolicy, Proposer  # noqa: F401  MOVED
