"""The JSON format, and what is kept out of it."""

import json

import pytest

from atf.errors import BadInput
from atf.report import stored
from atf.report.model import Verdict
from atf.report.text import Censor


def test_version_1_opens(sample):
    assert (sample.verdict, sample.slurm_version) == (Verdict.FAILED, "24.11.5")
    assert [node.name for node in sample.site.nodes if node.unusable] == ["n4"]


def test_what_is_written_is_still_the_format_of_the_newest_sample(sample, sample_file):
    assert json.loads(stored.dumps(sample)) == json.loads(sample_file.read_text())


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda data: data.update(format_version=2, checks=0), "format version 2.*Upgrade"),
        (lambda data: data.update(format_version="1"), 'format_version cannot be "1"'),
        (lambda data: data.update(format_version=0), "no format version 0"),
        (lambda data: data.pop("format"), "not a report"),
        (lambda data: data.pop("problems"), "damaged: report has no problems"),
        (lambda data: data.update(seconds=float("nan")), "seconds cannot be NaN"),
        (lambda data: data["checks"][1].update(outcome="ok"), r'checks\[1\].outcome cannot be "ok'),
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
