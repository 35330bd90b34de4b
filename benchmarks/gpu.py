"""`atf gpu hold` and `watch` beside a plain torch script, on this machine's first GPU.

    python benchmarks/gpu.py

Needs an idle GPU, the `gpu` extra and torch; for the last row also Slurm, as for a sandbox.
Exits with 1 if a target is missed.
"""

import json
import os
import pty
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from atf.gpu import nvml  # noqa: E402
from atf.gpu.asking import parse_answers, probe_command  # noqa: E402

RUNS = 3
ATF = [sys.executable, "-m", "atf", "gpu"]
HOLD = [*ATF, "hold", "--gpus=0", "--sleep=0", "--interval=1", "--json"]
TORCH = """
import json, time, torch
torch.backends.cuda.matmul.allow_tf32 = False
total = torch.cuda.mem_get_info()[1]
ballast = torch.empty(int(0.95 * total) - 2**31, dtype=torch.uint8, device="cuda")
a, b = torch.randn(2, 4096, 4096, device="cuda")
while True:
    began, products = time.monotonic(), 0
    while time.monotonic() - began < 1:
        for _ in range(10):
            a @ b
        torch.cuda.synchronize()
        products += 10
    rate = products * 2 * 4096**3 / (time.monotonic() - began) / 1e12
    print(json.dumps({"state": "computing", "tflops": rate}), flush=True)
"""


@contextmanager
def running(command, **streams):
    with subprocess.Popen(command, cwd=ROOT, text=True, **streams) as process:
        try:
            yield process
        finally:
            process.kill()


def seconds_until(condition, since):
    while not condition():
        if time.monotonic() - since > 60:
            sys.exit("gave up waiting for the GPU's memory")
        time.sleep(0.002)
    return time.monotonic() - since


def measure_load(command, card):
    """Both loads are timed from outside, by the memory that NVML says is in use."""
    idle, total = card.memory()
    launched = time.monotonic()
    with running(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        held = seconds_until(lambda: card.memory()[0] > 0.9 * total - 2**31, launched)
        statuses = (json.loads(line) for line in process.stdout)
        rates = (status["tflops"] for status in statuses if status["state"] == "computing")
        next(rates)
        samples = [(next(rates), card.utilisation()) for _ in range(2)]
        memory = psutil.Process(process.pid).memory_info().rss
        interrupted = time.monotonic()
        process.send_signal(signal.SIGINT)
        released = seconds_until(lambda: card.memory()[0] < idle + 2**26, interrupted)
        process.wait()
    return {
        "held": held,
        "memory": memory / 1e6,
        "released": released,
        "tflops": statistics.mean(rate for rate, _ in samples),
        "utilisation": min(utilisation for _, utilisation in samples),
    }


def median_load(command, card):
    measure_load(command, card)  # warms the page cache and the driver's JIT cache
    runs = [measure_load(command, card) for _ in range(RUNS)]
    return {key: statistics.median(run[key] for run in runs) for key in runs[0]}


def watch_cpu_percent():
    """The live table on a terminal, beside a claimed and busy GPU, once it has started."""
    screen, terminal = pty.openpty()

    def drain():
        with suppress(OSError):
            while os.read(screen, 65536):
                pass

    threading.Thread(target=drain, daemon=True).start()
    with (
        running(HOLD, stdout=subprocess.DEVNULL),
        running([*ATF, "watch"], stdout=terminal, env={**os.environ, "TERM": "xterm"}) as process,
    ):
        time.sleep(2)
        watcher = psutil.Process(process.pid)
        watcher.cpu_percent()
        percent = watcher.cpu_percent(interval=15)
        if process.poll() is not None:
            sys.exit("watch failed")
        return percent


def probe_seconds():
    """With all that a job of MPS is asked, which is the most."""
    with tempfile.TemporaryDirectory() as folder:
        command = probe_command(Path(folder), 30, "cards=1", "host", "reach")
        began = time.monotonic()
        found = parse_answers(subprocess.run(command, capture_output=True, text=True).stdout)
    return time.monotonic() - began if found["cards"][0]["fault"] is None else float("inf")


def hardware_test_seconds():
    began = time.monotonic()
    command = [sys.executable, "-m", "pytest", "testsuite/test_hardware.py", "--atf-real-gpus"]
    passed = subprocess.run([*command, "--atf-cluster=sandbox", "-q"], cwd=ROOT).returncode == 0
    return time.monotonic() - began if passed else float("inf")


def main():
    card = nvml.cards()[0]
    os.environ["CUDA_VISIBLE_DEVICES"] = card.uuid
    ours, torch = median_load(HOLD, card), median_load([sys.executable, "-c", TORCH], card)
    print(f"{card.name}, medians of {RUNS} runs\n\n{'':16}{'atf':>8}{'torch':>8}")
    for key in ours:
        print(f"{key:16}{ours[key]:8.2f}{torch[key]:8.2f}")
    rows = [
        ("launch to memory held, s", ours["held"], "<=", 0.8),
        ("  times sooner than torch", torch["held"] / ours["held"], ">=", 5),
        ("host memory, of torch's", ours["memory"] / torch["memory"], "<=", 1 / 3),
        ("Ctrl-C to released, s", ours["released"], "<=", 0.3),
        ("utilisation, %", ours["utilisation"], ">=", 95),
        ("FP32 rate, of torch's", ours["tflops"] / torch["tflops"], ">=", 0.5),
        ("watch, % of a core", watch_cpu_percent(), "<=", 1),
        ("the probe, s", statistics.median(probe_seconds() for _ in range(RUNS)), "<=", 1),
        ("hardware tests, s", hardware_test_seconds(), "<=", 60),
    ]
    missed = 0
    for name, value, relation, target in rows:
        met = value <= target if relation == "<=" else value >= target
        missed += not met
        print(f"{name:28}{value:8.2f}  {relation} {target:<6.3g}{'' if met else 'MISSED'}")
    return bool(missed)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ.setdefault("ATF_GPU_LEDGER", folder)
        sys.exit(main())
