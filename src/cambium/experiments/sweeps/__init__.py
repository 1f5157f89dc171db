"""A grid of runs from one file, on local processes or on Slurm."""
