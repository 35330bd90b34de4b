"""The recipes in the README and docs/clusters.md work as they are written."""

import re
import sys
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from atf import NodeShape, Sandbox, Shape
from atf.report import stored
from tests import harness
from tests.harness import ROOT


def recipes(page, heading):
    section = (ROOT / page).read_text().partition(f"\n## {heading}")[2].partition("\n## ")[0]
    return re.findall(r"```sh\n(.*?)```", section, re.S)


@pytest.fixture
def site():
    with Sandbox(Shape((NodeShape(3, "gpu:2"),))) as sandbox:
        yield sandbox


@pytest.fixture
def sh(site, tmp_path):
    def sh(script, *flags, **variables):
        path = f"{Path(sys.executable).parent}:{site.environment['PATH']}"
        env = {**site.environment, "PATH": path, **variables}
        return harness.run(["sh", *flags, "-c", script], tmp_path, env)

    # One check stands for the whole suite, which has runs of its own.
    (tmp_path / "pytest.ini").write_text("[pytest]\natf_query_rate = 200\n")
    return lambda script, *flags, **variables: sh(
        script.replace(
            "atf test ", "atf test test_gpu_jobs.py -k 'without_a_count and srun' "
        ).replace("-m smoke", ""),
        *flags,
        **variables,
    )


def scontrol(site, words):
    assert site.slurm.run(["scontrol", *words.split()]).ok


def test_readme(sh):
    status, output = sh(*recipes("README.md", "Use"), "-e")

    assert (status, output.count("atf: PASSED")) == (0, 3), output


def test_accepting_nodes_leaves_evidence(site, sh, tmp_path):
    user = site.inventory.config["slurmuser"].partition("(")[0]
    scontrol(site, f"create reservation=accept nodes=n[2-3] users={user} start=now duration=60")

    status, output = sh(*recipes("docs/clusters.md", "Accept"))

    assert (status, len(output.splitlines()) < 40) == (0, True), output
    report = stored.load(tmp_path / "accepted")
    assert (report.user, report.note) == (user, "Order 4711")
    assert [(node.name, node.slurm_version) for node in report.site.nodes] == [
        (name, str(site.inventory.version)) for name in ("n2", "n3")
    ]
    for node in report.site.nodes:
        jobs = site.slurm.query("squeue", "-h", "-t", "all", "-w", node.name, "-o", "%i").split()
        assert all(gpu.jobs and set(gpu.jobs) <= set(jobs) for gpu in node.gpus)
    assert "no card was asked" in output
    assert "no card was asked" in (tmp_path / "accepted/report.html").read_text()


def test_nightly_check_is_silent_until_something_is_new(site, sh, tmp_path):
    nightly, night = recipes("docs/clusters.md", "Check every night")
    assert sh(nightly, HOME=str(tmp_path))[0] == 0
    assert sh(nightly, HOME=str(tmp_path)) == (0, "")
    assert sh(night) == (0, "")

    assert site.slurm.run(["salloc", "--no-shell", "--immediate", "-w", "n1", "--gres=gpu:1"]).ok
    assert sh(night) == (0, "")
    assert re.search(r"Last right:\n  n1 GPU 0: \d+ minute", (tmp_path / "night.log").read_text())

    scontrol(site, "update nodename=n3 state=drain reason=Xid79")
    status, output = sh(night)
    assert (status, "n3 GPU 0,1: right -> out" in output) == (1, True), output
    families = text_string_to_metric_families((tmp_path / "atf.prom").read_text())
    samples = {each.name: each.samples for each in families}
    assert [each.labels["node"] for each in samples["atf_node_out"] if each.value] == ["n3"]
    assert all(each.value for each in samples["atf_gpu_last_right_timestamp_seconds"])

    with (tmp_path / "site.toml").open("a") as file:
        file.write('\n[out]\nn3 = "new board"\n')
    status, output = sh(night.replace("=7d", "=1s"))
    assert (status, "  n1 GPU 0: not seen right within" in output) == (3, True), output


def test_change_and_ticket(site, sh, tmp_path):
    status, output = sh(*recipes("docs/clusters.md", "Change"), "-e")
    assert (status, "0 regressions" in output) == (0, True), output

    assert site.slurm.run(["salloc", "--no-shell", "--immediate", "-w", "n1", "-c6"]).ok
    job = site.slurm.query("sbatch", "--parsable", "-w", "n1", "--gres=gpu:1", "--wrap=true")
    (tmp_path / "job.sh").write_text("#!/bin/sh\n#SBATCH --gres=gpu:2 -n2\nsrun python train.py\n")
    status, output = sh(*recipes("docs/clusters.md", "Answer"), "-e", job=job.strip())
    assert (status, "holds 6 CPUs" in output, "The job works." in output) == (0, True, True), output
