"""The metrics, and the alert rules that go with them."""

import os
import re
import shutil
import stat
import subprocess
from pathlib import Path

import pytest
from msgspec.structs import replace
from prometheus_client.parser import text_string_to_metric_families

from atf.report import metrics, stored
from atf.report.model import Report

HERE = Path(__file__).parent
RULES = HERE.parents[1] / "monitoring/alerts.yml"


@pytest.fixture
def report():
    return stored.load(HERE / "samples/report-v3.json")


def samples_in(file):
    return [it for each in text_string_to_metric_families(file.read_text()) for it in each.samples]


def test_the_marks_add_up_to_the_gpus_however_many_there_are(report, tmp_path):
    report.site.nodes = [replace(report.site.nodes[1], name=f"n{at}") for at in range(600)]
    metrics.write(report, file := tmp_path / "atf.prom")

    assert sum(each.value for each in samples_in(file) if each.name == "atf_gpus") == 1200
    assert file.read_text().count("# TYPE atf_gpus ") == 1


def test_node_exporter_can_read_them_whatever_the_umask(report, tmp_path):
    before = os.umask(0o077)
    try:
        metrics.write(report, file := tmp_path / "atf.prom")
    finally:
        os.umask(before)
    assert stat.S_IMODE(file.stat().st_mode) == 0o644


def test_runs_of_two_partitions_share_no_series(report, tmp_path):
    series = []
    for name in "ab":
        metrics.write(replace(report, scope={"partition": name}), file := tmp_path / f"{name}.prom")
        series.append({(each.name, *each.labels.items()) for each in samples_in(file)})
    assert (bool(series[0]), series[0] & series[1]) == (True, set())


def test_a_run_that_never_reached_the_controller_keeps_its_label(report, tmp_path, monkeypatch):
    (conf := tmp_path / "slurm.conf").write_text("ClusterName=Orion\n")
    monkeypatch.setenv("SLURM_CONF", str(conf))
    metrics.write(report, usual := tmp_path / "usual.prom")
    for file, name in ((usual, "atf"), (tmp_path / "first.prom", "orion")):
        metrics.write(Report("", report.started, problems=["no answer"]), file)
        assert {each.labels["cluster"] for each in samples_in(file)} == {name}


def test_the_rules_name_only_metrics_that_are_written(report, tmp_path):
    metrics.write(report, file := tmp_path / "atf.prom")
    used = set(re.findall(r"\batf_\w+", RULES.read_text()))
    assert (len(used), used - {each.name for each in samples_in(file)}) == (5, set())


@pytest.mark.parametrize("words", ["check metrics", f"check rules {RULES}", "test rules"])
def test_promtool_agrees(report, tmp_path, words):
    if not shutil.which("promtool"):
        pytest.skip("needs promtool: install Debian's package prometheus")
    metrics.write(report, file := tmp_path / "atf.prom")
    argv = ["promtool", *words.split(" ", 2), *[HERE / "alerts_test.yml"] * ("test r" in words)]
    result = subprocess.run(argv, input=file.read_text(), capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
