"""Speculative decoding: drafts tokens cheaply, and verifies them all in one forward pass of the target.

Read `loop.py` first. Its `Scheduler` (`scheduler.py`) keeps a batch of sequences running. In each round a `DraftPolicy`
(`policies/`) has a `Proposer` (`proposer.py`) make a `Draft` for the whole batch, and the `RejectionSampler`
(`rejection_sampler.py`) decides how much of it is accepted. `generate.py` runs the same loop with no drafter.
"""
