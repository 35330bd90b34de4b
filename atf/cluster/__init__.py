"""Any cluster: its nodes, what tests need of it, and attaching to one."""
