"""A docker/run in progress, and the containers that belong to it."""

import json
import re
import signal
import subprocess
import time
from pathlib import Path

DOCKER_RUN = Path(__file__).parents[2] / "docker" / "run"

# A command for docker/run that keeps the cluster up for as long as the test lives.
HOLD = ("--", "sh", "-c", "echo holding; cat")


def docker(*args):
    done = subprocess.run(["docker", *args], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, f"docker {' '.join(args)}: {done.stdout}{done.stderr}"
    return done.stdout


def eventually(probe, what, timeout=120, pause=0.3):
    deadline = time.monotonic() + timeout
    while not (found := probe()):
        assert time.monotonic() < deadline, f"waited {timeout} s for {what}"
        time.sleep(pause)
    return found


class Run:
    def __init__(self, folder, *args):
        self.results = folder / "results"
        self._log = folder / "output"
        self._containers = {}
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [DOCKER_RUN, "--results", self.results, *args],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                # As a shell starts it: in a group of its own, and open to Ctrl-C.
                start_new_session=True,
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.stdin.close()
        self.process.terminate()
        self.process.wait(120)

    @property
    def output(self):
        return self._log.read_text()

    def wait_for(self, pattern):
        def printed():
            ended = self.process.poll() is not None
            found = re.search(pattern, self.output, re.MULTILINE)
            assert found or not ended, f"docker/run ended before {pattern!r}:\n{self.output}"
            return found

        return eventually(printed, repr(pattern), timeout=800)

    def held(self):
        self.wait_for("^holding$")
        return self

    @property
    def project(self):
        return self.wait_for(r"Starting (\S+)")[1]

    @property
    def _ours(self):
        return "--quiet", "--filter", f"label=com.docker.compose.project={self.project}"

    def container(self, host):
        if host not in self._containers:
            service = f"label=com.docker.compose.service={host}"
            (self._containers[host],) = docker("ps", "-a", *self._ours, "--filter", service).split()
        return self._containers[host]

    def inspect(self, host):
        return json.loads(docker("inspect", self.container(host)))[0]

    def on(self, host, *command, user="tester"):
        return docker("exec", "--user", user, self.container(host), *command)

    def leftovers(self):
        kinds = ("ps", "--all"), ("network", "ls"), ("volume", "ls")
        return [name for kind in kinds for name in docker(*kind, *self._ours).split()]
