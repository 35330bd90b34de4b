# Lets the nodes of compose.yaml confine jobs to their devices. SYS_ADMIN is for a cgroup namespace
# and a mount in it, whose root is the container's own cgroup: nothing of the host's is mounted.

x-node: &node
  cap_add: [SYS_ADMIN]
  # Docker's AppArmor profile forbids every mount.
  security_opt: ["apparmor:unconfined"]

services:
  gpu-node-1: *node
  gpu-node-2: *node
