"""Estimates the memory, disk and time that a run needs, and divides a budget of time.

Nothing here runs the target. Sizes are in bytes, and assume that every answer reaches its length limit.
"""
