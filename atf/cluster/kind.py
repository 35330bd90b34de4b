"""The kinds of cluster that a run can test."""

import enum


class ClusterKind(str, enum.Enum):
    ATTACHED = "attached"
    """Somebody's cluster, which is never changed."""
    SANDBOX = "sandbox"
    """Private clusters, each built as a test asks."""
    TWIN = "twin"
    """One private cluster, built like a site's."""
