s/^ProctrackType=.*/ProctrackType=proctrack\/cgroup/
/^PartitionName=gpu /a PartitionName=short Nodes=gpu-node-[1-2] MaxTime=15 PriorityTier=2 State=UP
