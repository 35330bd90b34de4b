"""Where tests run: a private sandbox, or somebody's cluster that atf attaches to."""
