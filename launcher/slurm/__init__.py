"""The Slurm backend, over SSH or on a login node."""
