"""What an upgrade of Slurm would do to a site, rehearsed on its twin."""
