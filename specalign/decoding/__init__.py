"""Speculative decoding: drafts tokens cheaply, and verifies them all in one forward pass of the target.

Read `loop.py` first. It runs each `Sequence` (`sequence.py`) through rounds, in which a `DraftPolicy` (`policies/`)
asks a `Proposer` (`proposer.py`) for a `Draft`, and the `RejectionSampler` (`rejection_sampler.py`) decides how much of
that draft is accepted. `plain_batch.py` is a separate loop without speculation, which generates training data.
"""
