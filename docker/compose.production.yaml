# Lets the nodes of compose.yaml have eight device files of NVIDIA's major number. Their minor
# numbers are far above those of any card that the host may have, so they lead nowhere.

x-node: &node
  device_cgroup_rules:
    - c 195:200 rwm
    - c 195:201 rwm
    - c 195:202 rwm
    - c 195:203 rwm
    - c 195:204 rwm
    - c 195:205 rwm
    - c 195:206 rwm
    - c 195:207 rwm

services:
  gpu-node-1: *node
  gpu-node-2: *node
