"""Acceptance tests for GPU scheduling in Slurm."""
