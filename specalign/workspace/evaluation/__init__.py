"""The steps of `stage=evaluate` that read or write the run folder. `specalign.evaluation` does the measuring."""
