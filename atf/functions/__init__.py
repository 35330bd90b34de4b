"""The function API: the names that tests written for Slurm's own test library call."""
