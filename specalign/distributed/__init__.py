"""The ranks of one command, and SLURM."""
