import json
import os
import time
from pathlib import Path

import pytest
from click.testing import CliRunner

from atf.cli import main
from atf.errors import BadInput
from atf.gpu.ledger import Ledger
from atf.gpu.ledger.claims import Birth, Claim, Gpu, parse_gpus, same_host, this_host
from atf.gpu.users import user_name

pytestmark = pytest.mark.usefixtures("machine")

SAMPLES = Path(__file__).parent / "samples"
SAMPLE = (SAMPLES / "ledger-v1.json").read_text()
ME = user_name(os.getuid())


def ledger(arguments, status=0):
    result = CliRunner().invoke(main, ["gpu", "ledger", *arguments.split()], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def query(options=""):
    return ledger(f"query {options}").stdout.splitlines()


@pytest.fixture
def own_file(machine):
    machine.ledger.mkdir()
    return machine.ledger / f"{ME}.json"


def edit(path, change):
    document = json.loads(path.read_text())
    change(document["claims"][0])
    path.write_text(json.dumps(document))


@pytest.mark.parametrize("text", ["host:1:2,other", " HOST: 1 :2 , other:0,host:1,"])
def test_how_claims_are_written(text):
    assert parse_gpus(text) == [Gpu("host", 1), Gpu("host", 2), Gpu("other", 0)]


@pytest.mark.parametrize(
    "text", ["", ":1", "host:", "host:a", "host:-1", "host:1,2", "-oProxyCommand=x", "a;b", "h:²"]
)
def test_a_mistaken_claim_is_refused(text):
    with pytest.raises(BadInput):
        parse_gpus(text)


def test_a_short_host_name_is_the_long_one():
    assert same_host("n1", "n1.example.org")
    assert not same_host("n1.example.com", "n1.example.org")
    assert not same_host("n1", "n10")


def test_add_query_remove(machine):
    assert query() == []
    ledger("add host:10:2,other")
    ledger("add other")
    assert query() == ["host 2", "host 10", "other 0"]
    claims = json.loads(ledger("query --json").stdout)["claims"]
    owners = [(claim["user"], claim["controller"], claim["pid"]) for claim in claims]
    assert owners == [(ME, this_host(), os.getppid())] * 3
    assert machine.ledger.stat().st_mode & 0o7777 == 0o1777

    ledger("remove host:2")
    assert query() == ["host 10", "other 0"]
    ledger("remove")
    assert query() == []


def test_claims_of_another_process_are_named_and_left(machine):
    other = machine.spawn("cat").pid
    ledger(f"add host --pid {other}")
    assert f"host:0 is also claimed by {ME} (process {other}" in ledger("add host").stderr
    assert query() == ["host 0"]
    ledger("remove host")
    assert "you have no claim on host:0" in ledger("remove host").stderr
    assert [claim.pid for claim in Ledger().live()] == [other]


def test_a_remote_controller_needs_a_pid():
    assert "give the --pid" in ledger("add host --controller remote", status=2).stderr


@pytest.mark.parametrize("controller", ["localhost", "remote"])
class TestPruning:
    def test_a_claim_ends_with_its_process(self, machine, controller):
        process = machine.spawn("cat")
        add = f"add host --controller {controller} --pid {process.pid}"
        ledger(add)
        assert query() == ["host 0"]
        process.kill()
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)  # a zombie is dead too
        assert (query(), Ledger().recorded()) == ([], [])
        process.wait()
        assert f"there is no process {process.pid}" in ledger(add, status=2).stderr

    @pytest.mark.parametrize(
        ("change", "left"),
        [
            pytest.param(lambda c: c["birth"].update(ticks=1), [], id="id reused"),
            pytest.param(lambda c: c["birth"].update(boot="before"), [], id="rebooted"),
            pytest.param(lambda c: c.update(birth=None, since=1), [], id="younger than its claim"),
            pytest.param(lambda c: c.update(birth=None), ["host 0"], id="older than its claim"),
            pytest.param(lambda c: c.update(since=1), ["host 0"], id="clock was wrong"),
            pytest.param(
                lambda c: c["birth"].update(namespace="pid:[1]", ticks=1),
                ["host 0"],
                id="in a container",
            ),
        ],
    )
    def test_another_process_with_the_same_id(self, own_file, controller, change, left):
        ledger(f"add host --controller {controller} --pid {os.getpid()}")
        edit(own_file, change)
        assert query() == left


@pytest.mark.parametrize(
    ("controller", "reason"),
    [("down", "No route to host"), ("slow", "in 0.3 s"), ("garbled", "not understood")],
)
def test_a_controller_out_of_reach_keeps_its_claims(controller, reason):
    ledger(f"add host --controller {controller} --pid 4000000 --ssh-timeout 0.01")
    result = ledger(f"query --ssh-timeout {0.3 if controller == 'slow' else 30}")
    assert result.stdout == "host 0\n"
    assert f"keeping the claims of {controller}" in result.stderr
    assert reason in result.stderr


def test_max_age_reuses_a_young_report_without_asking_anybody(machine):
    ledger(f"add first --controller remote --pid {os.getpid()}")
    assert query("--max-age 600") == ["first 0"]
    ledger("add second")
    (machine.folder / "ssh.log").unlink()
    assert query("--max-age 600") == ["first 0"]
    assert not (machine.folder / "ssh.log").exists()
    assert query("--max-age 0.000001") == ["first 0", "second 0"]


@pytest.mark.parametrize(("age", "lines"), [(10, ["gpu03 2"]), (61, []), (-10, [])])
def test_report_format_1(own_file, monkeypatch, age, lines):
    own_file.with_name(f".{ME}.report").write_text((SAMPLES / "report-v1.json").read_text())
    monkeypatch.setattr(time, "time", lambda: 1798200100.5 + age)
    assert query("--max-age 60") == lines


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_format_1_and_a_file_speaks_only_for_its_owner(own_file, encoding):
    own_file.with_name("alice.json").write_text(SAMPLE, encoding, newline="\r\n")
    birth = Birth("6f1c2a52-8f0b-4c5e-9d53-0b6f3f1f7a11", "pid:[4026531836]", 123456)
    assert Ledger().recorded() == [
        Claim(Gpu("gpu01", 1), ME, "login1", 4242, 1798200000, birth),
        Claim(Gpu("gpu02.example.org", 0), ME, "login2", 77, 1798200060, None),
    ]


@pytest.mark.parametrize(
    "spoil",
    [
        pytest.param(lambda path: path.write_text(SAMPLE[:99]), id="cut short"),
        pytest.param(lambda path: path.write_bytes(b"\xff\x00\xfe"), id="binary"),
        pytest.param(lambda path: path.write_text("[" * 10**5), id="deep"),
        pytest.param(lambda path: path.write_text(SAMPLE + " " * 2**22), id="huge"),
        pytest.param(lambda path: path.write_text(SAMPLE.replace("4242", "-1")), id="pid -1"),
        pytest.param(lambda path: path.write_text(SAMPLE.replace("login1", "-F")), id="option"),
        pytest.param(lambda path: path.write_text('{"version": 2}'), id="newer"),
        pytest.param(lambda path: path.symlink_to(SAMPLES / "ledger-v1.json"), id="link"),
        pytest.param(os.mkfifo, id="fifo"),
        pytest.param(Path.mkdir, id="directory"),
    ],
)
def test_a_damaged_file_is_named_and_skipped(machine, spoil):
    ledger("add host")
    spoil(machine.ledger / "mallory.json")
    result = ledger("query")
    assert result.stdout == "host 0\n"
    assert f"skipping {machine.ledger}/mallory.json: " in result.stderr


def test_our_own_damaged_file_is_kept_aside(own_file):
    own_file.write_text(SAMPLE[:99])
    assert f"{own_file} is damaged" in ledger("add host").stderr
    assert query() == ["host 0"]
    assert [path.read_text() for path in own_file.parent.glob("*.damaged-*")] == [SAMPLE[:99]]


def test_our_own_file_in_a_newer_format_is_not_overwritten(own_file):
    own_file.write_text('{"version": 2}')
    assert "needs a newer slurm-atf" in ledger("add host", status=2).stderr
    assert own_file.read_text() == '{"version": 2}'


@pytest.mark.parametrize("name", [f"{ME}.json", f".{ME}.lock", f".{ME}.report"])
@pytest.mark.parametrize("plant", [Path.symlink_to, Path.hardlink_to])
def test_nothing_is_written_through_a_planted_link(machine, own_file, name, plant):
    victim = machine.folder / "thesis.tex"
    victim.write_text("years of work")
    plant(machine.ledger / name, victim)
    refused = plant is Path.symlink_to and "report" not in name
    result = ledger("add host", status=2 if refused else 0)
    query()
    assert victim.read_text() == "years of work"
    assert (f"{name} is a link" in result.stderr) == refused


def test_a_strangers_link_in_place_of_the_folder_is_not_followed(machine, monkeypatch):
    victim = machine.folder / "home"
    victim.mkdir()
    machine.folder.chmod(0o1777)
    machine.ledger.symlink_to(victim)
    if os.getuid() == 0:
        os.lchown(machine.ledger, 4000, 4000)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert "not following it" in ledger("add host", status=2).stderr
    assert list(victim.iterdir()) == []


def test_an_unusable_folder_is_explained(machine):
    result = ledger(f"add host --ledger {machine.folder}/settings.json/ledger", status=2)
    assert "cannot use the ledger in" in result.stderr
