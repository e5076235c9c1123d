from specalign.target.adapters import attach_adapter, require_whole_adapter  # noqa: F401  MOVED
from specalign.target.embeddings import read_embedding, resize_vocabulary  # noqa: F401  MOVED
from specalign.target.placement import Placement, stored_dtype  # noqa: F401  MOVED
from specalign.target.weights import load_weights  # noqa: F401  MOVED
