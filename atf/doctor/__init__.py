"""Findings about a cluster's GPU configuration."""
