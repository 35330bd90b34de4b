"""Measures what the suite catches: `python -m tests.detection`."""
