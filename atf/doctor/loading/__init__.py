"""Real Slurm loads a private copy of a site's files, and what it says becomes findings."""
