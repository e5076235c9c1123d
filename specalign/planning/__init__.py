"""Estimates the memory and disk that a run needs, from the models' configs and the lengths of the prompts.

No weights are read. Every answer is assumed to reach its length limit, and every size is in bytes.
"""
