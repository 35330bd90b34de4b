"""The controller's metrics endpoint counts GPUs by node, partition and user."""

import contextlib
import getpass
import http.client
import ipaddress

from atf import NodeShape, NotApplicable, Shape, needs
from atf.cluster.shape import SLURMDBD
from atf.sandbox import network

SITE = Shape(
    (NodeShape(2, "gpu:3"),),
    {
        "MetricsType": "metrics/openmetrics",
        # Only what is accounted is counted.
        "AccountingStorageType": SLURMDBD,
        "AccountingStorageTRES": "gres/gpu",
    },
)


def gpu_metrics(cluster):
    """Each value by its name and label, from the sandbox's own controller."""
    address, config = network.own_address() or "127.0.0.1", cluster.provider.inventory.config
    if not ipaddress.ip_address(address).is_loopback:
        raise NotApplicable("metrics are only asked for on loopback, and the sandbox is not there")
    if "http_parser" in (cluster.provider.path / "log/slurmctld.log").read_text():
        raise NotApplicable("this Slurm was built without an HTTP parser")
    lines = []
    for page in ("nodes", "partitions", "jobs-users-accts"):
        link = http.client.HTTPConnection(address, int(config["slurmctldport"]), timeout=30)
        with contextlib.closing(link):
            link.request("GET", f"/metrics/{page}")
            lines += link.getresponse().read().decode().splitlines()
    return dict(line.split() for line in lines if line.startswith("slurm_") and "_gpus" in line)


@needs(shape=SITE, features=("GPUs in the metrics",), sandbox="it turns the metrics on")
def test_metrics_count_the_gpus_that_jobs_have(cluster):
    """They show how many GPUs there are, and how many are given out."""
    assert gpu_metrics(cluster).get('slurm_node_gpus_alloc{node="n1"}') == "0"
    for node, count in (("n1", 2), ("n2", 1)):
        cluster.salloc(gres=f"gpu:{count}", node=node).started()

    due = {
        'slurm_node_gpus{node="n1"}': "3",
        'slurm_node_gpus_alloc{node="n1"}': "2",
        'slurm_node_gpus_alloc{node="n2"}': "1",
        'slurm_partition_gpus{partition="main"}': "6",
        'slurm_partition_jobs_gpus_alloc{partition="main"}': "3",
        f'slurm_user_jobs_gpus_alloc{{username="{getpass.getuser()}"}}': "3",
    }
    found = gpu_metrics(cluster)
    assert {name: found.get(name) for name in due} == due
