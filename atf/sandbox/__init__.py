"""A private, real Slurm that an ordinary user runs, and the twin of a site."""
