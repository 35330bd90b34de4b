"""The JSON format, and what is kept out of it."""

import json
import pprint
import re
from pathlib import Path

import pytest

from atf.errors import BadInput
from atf.report import stored
from atf.report.model import Verdict
from atf.report.text import Censor


def test_version_1_opens(sample):
    assert (sample.verdict, sample.slurm_version) == (Verdict.FAILED, "24.11.5")
    assert [node.name for node in sample.site.nodes if node.unusable] == ["n4"]


def is_within(old, new):
    if isinstance(old, dict):
        return all(is_within(value, new[key]) for key, value in old.items())
    if isinstance(old, list):
        return len(old) == len(new) and all(map(is_within, old, new))
    return old == new


def text_of(report):
    return b"".join(stored.encode(report)).decode()


@pytest.mark.parametrize("version", [1, 2])
def test_an_older_format_loses_nothing(sample_file, tmp_path, version):
    file = sample_file.with_name(f"report-v{version}.json")
    report, old = stored.load(file), json.loads(file.read_text())
    (tmp_path / "report.json").write_text(text := text_of(report))
    for node in old["shapes"][0]["nodes"]:
        for gpu in (gpu for gpu in node["gpus"] if gpu["mark"] == "not checked"):
            gpu["mark"] = "out" if node["unusable"] else "not sampled"

    assert is_within(old | {"format_version": stored.FORMAT_VERSION}, json.loads(text))
    assert stored.load(tmp_path) == report
    assert (report.faults, report.site.limits) == ([], None)


def test_what_is_written_is_still_the_format_of_the_newest_sample(sample_file):
    newest = sample_file.with_name(f"report-v{stored.FORMAT_VERSION}.json")
    assert json.loads(text_of(stored.load(newest))) == json.loads(newest.read_text())


def test_a_device_is_refused_unread():
    with pytest.raises(BadInput, match="/dev/zero is a device"):
        stored.load(Path("/dev/zero"))


def test_a_file_past_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "report.json").open("wb") as file:
        file.truncate(stored.MAX_BYTES + 1)
    with pytest.raises(BadInput, match="the limit is 1 GiB"):
        stored.load(tmp_path)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda data: data.update(format_version=4, checks=0), "format version 4.*Upgrade"),
        (lambda data: data.update(format_version=2), "damaged: it has no user"),
        (lambda data: data.update(format_version="1"), "damaged: .*got `str`.*format_version"),
        (lambda data: data.update(format_version=0), "no format version 0"),
        (lambda data: data.pop("format"), "not a report"),
        (lambda data: data.pop("problems"), "damaged: it has no problems"),
        (lambda data: data.update(seconds=float("nan")), "is damaged"),
        (lambda data: data["checks"][1].update(outcome="ok"), r"'ok'.*checks\[1\].outcome"),
        (lambda data: data["checks"].append(data["checks"][0]), "lists a check twice"),
        (lambda data: data.update(verdict="passed"), "does not follow from its checks"),
    ],
)
def test_newer_and_damaged_files_are_refused(sample_file, tmp_path, change, complaint):
    change(data := json.loads(sample_file.read_text()))
    (tmp_path / "report.json").write_text(json.dumps(data))
    with pytest.raises(BadInput, match=complaint):
        stored.load(tmp_path)


@pytest.mark.parametrize(
    "content",
    [b"", b'{"format": "slurm-at', b"<html>", b"\xff\x00\x01", b"[]", b"[" * 10**5],
    ids=range(6),
)
def test_other_files_are_refused_by_name(tmp_path, content):
    (tmp_path / "it").write_bytes(content)
    with pytest.raises(BadInput, match=f"{tmp_path}/it is .*not a report"):
        stored.load(tmp_path / "it")


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        ("said s3cr3t-value", "said [hidden]"),
        ("'xx...3t-value'", "'xx...[hidden]'"),
        ("--export=ALL,HF_TOKEN=abc x", "--export=ALL,HF_TOKEN=[hidden] x"),
        ("{'DB_PASSWORD': 'abc'}", "{'DB_PASSWORD': '[hidden]'}"),
        ("eyJhbGciOi.eyJleHAiOj.c2ln", "[hidden]"),
        ("'A=b\\nLEVEL=1\\n'", "'A=b\\nLEVEL=[hidden]\\n'"),
        ("MY_LEVEL=1 LEVEL=10 CUDA_VISIBLE_DEVICES=0", None),
        ("Grüße\tand\nlines", None),
        ("\x1b[2J\r\x00\u202e\udc80", "\\x1b[2J\\r\\x00\\u202e\\udc80"),
    ],
)
def test_text_is_kept_but_for_secrets_and_control_characters(text, kept):
    censor = Censor({"API_KEY": "s3cr3t-value", "LEVEL": "1", "CUDA_VISIBLE_DEVICES": "0"})
    assert censor(text) == (kept or text)


@pytest.mark.parametrize("name", ["DEPLOY_KEY", "HOLIDAY"])
@pytest.mark.parametrize(
    "show",
    [
        lambda env: "".join(f"{name}={value}" for name, value in env.items()),
        lambda env: "".join(f"{name}={value}" for name, value in env.items()).replace(
            "\n", "\nE  "
        ),
        repr,
        json.dumps,
        lambda env: pprint.pformat(env, width=20),
        lambda env: repr(repr(env)),
    ],
)
def test_a_value_of_several_lines_is_hidden_however_it_is_shown(name, show):
    env = {name: "first Narvik\r\nsecond Narvik\nzq\n"}
    assert not re.search("Narvik|zq", Censor(env)(show(env)))


def test_one_line_of_a_secret_and_a_secret_of_a_job_are_hidden():
    censor = Censor({"DEPLOY_KEY": "first Narvik\nsecond Narvik"})
    assert censor("bad line: second Narvik") == "bad line: [hidden]"
    assert censor(repr({"MY_TOKEN": "a b\nc"})) == "{'MY_TOKEN': '[hidden]'}"
    assert censor("-----BEGIN PRIVATE KEY-----\nabc\n-----END PRIVATE KEY-----.") == "[hidden]."
