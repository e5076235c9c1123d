"""The stages of a run, one to a file.

`pipeline.py` runs the ones that a command needs, as `specalign/config/stage_table.py` lists them.
"""
