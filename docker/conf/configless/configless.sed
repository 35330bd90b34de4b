# Slurm's own key in place of MUNGE's, and only the controller has these files.
s/^AuthType=.*/AuthType=auth\/slurm\nCredType=cred\/slurm\nSlurmctldParameters=enable_configless/
