"""The page, as a real browser shows it."""

import copy
import html
import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from msgspec.structs import replace

from atf.report import page, stored
from atf.report.model import Gpu, Health, Mark, Outcome
from atf.report.text import cleaned

HERE = Path(__file__).parent
HOSTILE = "\"'></pre></title></style><script>alert(1)</script><img src=x onerror=alert(1)>{{7*7}}"


def large(sample):
    """500 checks, a tenth of them wrong, on 64 nodes of 8 GPUs."""
    report = copy.deepcopy(sample)
    gpus = [Gpu(index, "h100", 100, Mark.RIGHT) for index in range(8)]
    report.site.nodes = [
        replace(sample.site.nodes[0], name=f"gpu{number:03}", gpus=gpus) for number in range(64)
    ]
    right = sample.having(Outcome.RIGHT)[0]
    wrong = copy.deepcopy(next(each for each in sample.checks if "salloc" in each.id))
    wrong.evidence.holds = [
        replace(wrong.evidence.holds[0], node=node.name, gpu=gpu.index)
        for node in report.site.nodes
        for gpu in gpus
    ]
    report.checks = [
        replace(right if number % 10 else wrong, id=f"test_{number // 35}.py::test_{number}")
        for number in range(500)
    ]
    return report


@pytest.fixture(scope="module")
def shown(tmp_path_factory):
    if not (browser := shutil.which("chromium")):
        pytest.skip("needs a browser: install Debian's package chromium")
    folder = tmp_path_factory.mktemp("pages")
    sample = stored.load(HERE / "samples/report-v1.json")
    hostile = stored.load(HERE / "samples/report-v3.json")
    hostile.past, hostile.site.nodes[0].health = [], Health("check", [0], 1, "said", 0.1)
    cleaned(hostile, lambda text: text + HOSTILE + "w" * 200)
    reports = {"sample": sample, "hostile": hostile, "large": large(sample)}
    for name, report in reports.items():
        (folder / f"{name}.html").write_text(page.render(report), encoding="utf-8")
    harness = Path(shutil.copy(HERE / "inspect_pages.html", folder))
    argv = [
        *(browser, "--headless", "--no-sandbox", "--disable-gpu", f"--user-data-dir={folder}/user"),
        *("--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"),
        *("--allow-file-access-from-files", "--dump-dom", harness.as_uri()),
    ]
    result = subprocess.run(argv, capture_output=True, text=True, timeout=110, check=False)
    found = re.search(r'<pre id="result">(.+?)</pre>', result.stdout, re.DOTALL)
    assert found, result.stderr
    return json.loads(html.unescape(found[1]))


def test_the_page_shows_what_a_sign_off_needs(shown):
    text = shown["sample"]["text"]
    for words in (
        "Failed",
        "attached cluster atf, Slurm 24.11.5",
        "gpu:2,mps:200",
        "n2 GPU 1; n3 GPU 0",
        "n4 is IDLE+DRAIN (<img src=x onerror=alert(1)>&amp;]]>",
        "A step of the whole GPU sees 100",
        "expected 50 / seen 5",
        "--gres=mps:100",
        "50 of 100 mps",
    ):
        assert words in text
    assert min(shown["sample"]["bars"]) > 10


def test_each_state_of_a_gpu_has_a_colour_of_its_own(shown):
    colours = dict(shown["sample"]["cells"])
    states = ("n1 GPU 0: right", "n2 GPU 1: wrong", "n4 GPU 0: out")
    assert len({colours[state] for state in states}) == 3


def test_hostile_text_stays_text_in_every_field(shown):
    assert HOSTILE in shown["hostile"]["text"]
    for found in shown.values():
        assert not {"script", "img", "link", "iframe"} & set(found["tags"])
        assert not {"src", "onerror"} & set(found["attributes"])
        assert found["deadLinks"] == []


def test_nothing_sticks_out_sideways(shown):
    assert {name: found["overflow"] for name, found in shown.items()} == dict.fromkeys(shown, 0)


def test_a_large_report_stays_short_on_screen_and_prints_whole(shown):
    found = shown["large"]
    assert len(found["cells"]) == 64 * 8
    assert found["gridHeight"] < 800
    assert found["height"] < 12 * 800
    assert (found["canUnfold"], found["unprinted"]) == (True, 0)


def test_like_nodes_of_a_large_site_are_folded_and_every_fault_shows(sample):
    def node(number):
        marks = [Mark.BUSY if number >> index & 1 else Mark.RIGHT for index in range(8)]
        marks[3] = Mark.WRONG if number == 1500 else marks[3]
        gpus = [Gpu(index, None, 0, mark) for index, mark in enumerate(marks)]
        return replace(sample.site.nodes[0], name=f"g{number}", gpus=gpus)

    sample.site.nodes = [node(number) for number in range(2000)]
    text = page.render(sample)

    assert (text.count('<div class="node'), len(text) < 200_000) == (10, True)
    assert 'title="g1500 GPU 3: wrong"' in text
