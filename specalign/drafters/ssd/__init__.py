"""Speculative speculative decoding (SSD): the draft model runs in a second process, and drafts during verification.

proposer.py runs in the decoder's process. It starts worker.py through worker_process.py, and the two exchange the
dataclasses of messages.py. outcomes.py is the algorithm.
"""
