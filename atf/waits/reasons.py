"""The kinds of reason that Slurm gives for a wait. scontrol writes a space in one as `_`."""

import re

NOT_PERMITTED = r"Job's.(QOS|account).not.permitted|uid.\d+.not.in.group|(Account|QOS)NotAllowed"
HOPELESS = re.compile(
    r"Partition(Config|Down|Inactive|NodeLimit|TimeLimit)|BadConstraints|Invalid(Account|QOS)"
    rf"|({NOT_PERMITTED}).*|DependencyNeverSatisfied|JobHeld\w+|JobHoldMaxRequeue"
    r"|\w*(launch_failed|held)\w*|(Assoc|QOS)Max\w*Per(Job|Node)\w*|QOSMin\w+|MaxMemPerLimit"
    r"|Reservation(Deleted|Invalid)"
)
"""Reasons that only an administrator can lift."""
PER_USER = re.compile(r"QOSMax\w+PerUser|AssocMaxJobsLimit")
BEHIND = re.compile(r"Priority|ReqNodeNotAvail|Nodes.required.for.job")
"""What Slurm says of a job whose nodes are kept for one ahead of it."""


def is_about_resources(reason: str) -> bool:
    """From 26.05 on, a sentence of the topology plugin can stand for `Resources`."""
    return bool(re.search(r"^Resources$|topology|^Required.nodes.lack", reason))
