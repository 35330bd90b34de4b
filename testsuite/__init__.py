"""The acceptance tests, a module per subject."""
