"""Searches sandboxes for orders of events in which Slurm breaks a rule."""
