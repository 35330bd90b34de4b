"""Run the commands of Slurm and read their output. All version differences end here."""
