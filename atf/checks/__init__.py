"""The rules that judge a history, and the defects that Slurm is known to have."""
