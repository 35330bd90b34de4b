import signal
import sys

import pytest
from click.testing import CliRunner

from atf.cli import main
from atf.errors import BadInput
from atf.gpu.driver import Device, select
from atf.gpu.hold import Plan
from atf.gpu.kernels import PERIOD
from atf.gpu.ledger import Ledger
from atf.gpu.load import patterns
from atf.gpu.sizes import GIB, MIB, parse_size

TOTAL, CONTEXT, MATRICES = 16 * GIB, 300 * MIB, 192 * MIB
DEVICES = [Device(0, "GPU-aa11", "A"), Device(1, "GPU-aa22", "B")]


def held(machine, options):
    return machine.json(f"hold --gpus 0 --duration 0 {options}")[0]["memory_held"]


def test_by_default_holds_95_percent_less_2_gib_of_every_gpu_side_by_side(machine):
    process = machine.start("hold --interval 0.05 --json")
    first = machine.until(process, lambda status: status["gpu"] == 0 and status["verified"])
    second = machine.until(process, lambda status: status["gpu"] == 1 and status["verified"])
    assert first["memory_held"] == second["memory_held"] == int(0.95 * TOTAL) - 2 * GIB
    assert machine.contexts() == [f"{process.pid}-0", f"{process.pid}-1"]


def test_the_duration_releases_everything(machine):
    last = machine.json("hold --duration 0.1")[-1]
    assert (last["state"], last["memory_held"], machine.contexts()) == ("released", 0, [])
    assert last["elapsed"] >= 0.1


def test_fill_takes_chunks_down_to_the_margin(machine):
    memory = held(machine, "--fill")
    assert (memory - MATRICES) % (100 * MIB) == 0
    assert 110 * MIB <= TOTAL - CONTEXT - memory < 210 * MIB


def test_out_of_memory_is_retried_256_mib_smaller_five_times(machine):
    machine.occupy(0, mebibytes=16384 - 2 * 300 - 8192 - 1)  # leaves us 8193 MiB
    assert held(machine, "--fraction 0.75 --reserve 2816M") == 8192 * MIB

    done = machine.run("hold --gpus 0 --fraction 0.75 --reserve 2560M")
    assert done.returncode == 2
    assert "after 5 retries" in done.stderr


def test_duty_cycle():
    phases = [Plan().phase(second) for second in (0, 4, 5, 7, 8, 13)]
    assert phases == [
        ("computing", 5),
        ("computing", 1),
        ("sleeping", 3),
        ("sleeping", 1),
        ("computing", 5),
        ("sleeping", 3),
    ]


def test_nothing_is_computed_while_sleeping(machine):
    process = machine.start("hold --gpus 0 --compute 0.2 --sleep 600 --interval 0.1 --json")
    asleep = machine.until(
        process, lambda status: status["state"] == "sleeping" and not status["tflops"]
    )
    later = machine.until(process, lambda status: True)
    assert asleep["verified"] > 0
    assert (later["state"], later["verified"]) == ("sleeping", asleep["verified"])


def test_pulse_is_at_most_one_product_every_tenth_of_a_second(machine):
    process = machine.start("hold --gpus 0 --pulse --interval 0.02 --json")
    status = machine.until(process, lambda status: status["verified"] >= 4)
    assert status["elapsed"] >= 0.1 * (status["verified"] - 1)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_releases_the_devices_and_the_claims(machine, number):
    process = machine.start("hold")
    assert "cuda:0  held       13.2 GiB of 16.0 GiB" in process.stdout.readline()
    claims = Ledger().recorded()
    assert [(claim.gpu.number, claim.pid) for claim in claims] == [
        (0, process.pid),
        (1, process.pid),
    ]
    process.send_signal(number)
    assert process.wait(timeout=30) == 0
    assert (machine.contexts(), Ledger().recorded()) == ([], [])


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ({"miscalculates": [1, 3]}, "computed a wrong result in 4096 of"),
        ({"lost": 1}, "failed in cuEventQuery: CUDA_ERROR_ECC_UNCORRECTABLE"),
    ],
)
def test_a_bad_device_is_named_and_everything_released(machine, fault, words):
    machine.set(**fault)
    done = machine.run("hold")
    assert done.returncode == 1
    assert done.stderr.startswith(f"Error: cuda:1 ({machine.uuid(1)}) {words}")
    assert (machine.contexts(), Ledger().recorded()) == ([], [])


def test_a_verification_that_never_ran_is_no_pass(machine):
    machine.set(skips_compare=True)
    assert machine.run("hold --duration 0.1").returncode == 1


def test_a_device_that_hangs_fails(machine):
    machine.set(hangs=True)
    impatient = (
        "from atf.cli import main; from atf.gpu import driver, load; "
        "driver._DRAIN_SECONDS = load.HUNG_SECONDS = 0.05; main(['gpu', 'hold', '--gpus=0'])"
    )
    process = machine.spawn(sys.executable, "-c", impatient)
    assert "has finished no product in 0.05 s" in process.stderr.read()
    assert process.wait() == 1


def test_claimed_devices_are_avoided_unless_slurm_gave_them(machine):
    first = machine.start("hold --gpus 0 --fraction 0")
    first.stdout.readline()
    assert {status["gpu"] for status in machine.json("hold --duration 0")} == {1}

    # The ledger knows a card by the machine's number, whatever CUDA calls it here.
    refused = machine.run("hold --gpus 1 --duration 0", CUDA_VISIBLE_DEVICES="1,0")
    assert refused.returncode == 2
    assert "GPU 0 is claimed by" in refused.stderr
    assert f"process {first.pid}" in refused.stderr

    in_job = machine.json("hold --duration 0", SLURM_JOB_ID="7", CUDA_VISIBLE_DEVICES="0")
    assert in_job[0]["uuid"] == machine.uuid(0)


@pytest.mark.parametrize("command", ["hold", "watch"])
def test_no_driver_is_said_in_one_line(machine, command):
    machine.set(no_driver=True)
    done = machine.run(command)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "no NVIDIA driver" in done.stderr


@pytest.mark.parametrize("command", ["hold", "watch"])
def test_no_extra_is_said_in_one_line(machine, command):
    program = (
        "import sys; sys.modules['cuda'] = sys.modules['pynvml'] = None; "
        f"from atf.cli import main; main(['gpu', '{command}'])"
    )
    (line,) = machine.spawn(sys.executable, "-c", program).stderr
    assert "slurm-atf[gpu]" in line


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--fraction 95", "0<=x<=1"),
        ("--fraction nan", "not a number"),
        ("--reserve lots", "'lots' is not an amount of memory"),
        ("--fill --fraction 0.5", "--fill cannot be combined with --fraction"),
        ("--pulse --sleep 1", "--pulse cannot be combined with --sleep"),
        ("--margin 1G", "--margin goes with --fill"),
    ],
)
def test_bad_options(options, words):
    result = CliRunner().invoke(main, ["gpu", "hold", *options.split()])
    assert result.exit_code == 2
    assert words in result.output


@pytest.mark.parametrize(
    "text", ["1,0", "cuda:1,cuda:0", " CUDA:1, 0,1,", "GPU-aa22,gpu-AA1", "aa22 0"]
)
def test_gpus_by_number_or_uuid(text):
    assert select(DEVICES, text) == DEVICES[::-1]


@pytest.mark.parametrize("text", ["2", "-1", "", "cuda:", "GPU-", "GPU-aa", "0,x"])
def test_a_mistaken_gpu_gets_the_valid_ones(text):
    with pytest.raises(BadInput, match=r"choose from 0 \(GPU-aa11\), 1 \(GPU-aa22\)"):
        select(DEVICES, text)


@pytest.mark.parametrize("text", ["1.5", "1.5G", " 1.5 GiB", "1536mb", "1572864K"])
def test_sizes(text):
    assert parse_size(text, GIB) == 1536 * MIB


@pytest.mark.parametrize("size", [128, 4096, 65536])
def test_the_expected_product_is_right_and_exact_in_fp32(size):
    a, b, expected = patterns(size)
    for i, j in ((0, 0), (3, 30), (30, 17)):
        terms = [a[k % PERIOD][i] * b[k % PERIOD][j] for k in range(size)]
        assert expected[i][j] == sum(terms)
        assert max(map(abs, terms)) * size <= 2**24
