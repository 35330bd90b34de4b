s/^ProctrackType=.*/ProctrackType=proctrack\/cgroup/
/^PartitionName=gpu /a PartitionName=urgent Nodes=gpu-node-[1-2] MaxTime=60 PriorityTier=2 State=UP
