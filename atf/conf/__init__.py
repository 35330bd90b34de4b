"""Reads the files that a site writes into typed values."""
