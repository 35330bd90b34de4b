"""Clusters whose nodes share no folder with the submit host, as on Kubernetes."""

CHANNEL = "so Slurm carried the tasks' input and output"


def test_smoke_and_nightly_pass_with_auth_slurm_and_configless_nodes(docker_run):
    script = "atf test -m smoke --atf-every-node && atf nightly /tmp/atf && atf nightly /tmp/atf"
    profiles = "--profile=unshared", "--profile=configless"
    done = docker_run("--slurm=26.05", *profiles, "--", "sh", "-c", f"cd /work && {script}")

    assert (done.returncode, CHANNEL in done.stdout) == (0, True), done.stdout + done.stderr
    assert "GPUs: 8 in all: 8 right" in done.stdout


def test_cards_are_asked(docker_run):
    command = "testsuite/test_each_kind.py", "--atf-report=/results/report"
    done = docker_run("--profile=unshared", "--profile=production", *command)

    assert (done.returncode, CHANNEL in done.stdout) == (0, True), done.stdout + done.stderr
    assert ("8 right" in done.stdout, "no card was asked" in done.stdout) == (True, False)
