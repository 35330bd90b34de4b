"""Loads atf's plugin from this checkout, so that the tests also run where it is not installed."""

pytest_plugins = ["atf.plugin", "pytester"]
