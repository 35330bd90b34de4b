"""The plan for somebody's cluster: a harmless way to each GPU, or the reason for none."""
