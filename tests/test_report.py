import dataclasses
import json
import re
from pathlib import Path

import pytest
from support import ROOT, Cyclic, watch

from gradleak import Finding, Report
from gradleak.cli import main

FORMAT_1 = ROOT / "tests" / "data" / "report-format-1.json"
MARKUP = '<script>alert("x")</script>$\\bad$\x1b[2J'


def test_a_format_1_report_opens_whole():
    report = Report.load(FORMAT_1)
    stored, loaded = json.loads(FORMAT_1.read_text()), report.to_dict()
    assert stored.pop("findings")[0].items() <= loaded["findings"][0].items()
    assert stored.items() <= loaded.items()
    assert (report.finished, report.released, report.memory) == (True, [], None)
    assert (report.halted, report.findings[0].culprit, report.findings[0].ranks) == (True, "LeakyStd.ctx.std", (0,))


def test_what_is_written_is_what_the_monitor_holds():
    report = watch(Cyclic(), 700)
    assert Report.load("gradleak/report.json") == report
    assert json.loads(Path("gradleak/report.json").read_text()) == report.to_dict()
    with pytest.raises(dataclasses.FrozenInstanceError):
        report.findings[0].step = 0


def edited(**changes):
    return json.dumps({**json.loads(FORMAT_1.read_text()), **changes})


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (lambda: "", "cut off"),
        (lambda: edited()[:200], "cut off"),
        (lambda: "[" * 100_000, "not JSON"),
        (lambda: '{"name": "package"}', "no format number"),
        (lambda: "[1]", "no format number"),
        (lambda: '{"format": 1}', "'findings' is missing"),
        (lambda: edited(findings=[{"kind": "other"}]), "'kind'"),
        (lambda: edited(history={"step": [1], "a": []}), "'history'"),
        (lambda: edited(format=2), "newer"),
        (lambda: " " * 17_000_000, "too large"),
    ],
)
def test_a_bad_file_is_refused_in_one_line(content, cause, capsys):
    Path("bad.json").write_text(content())
    with pytest.raises(ValueError, match=cause):
        Report.load("bad.json")
    assert main(["report", "bad.json"]) == 2
    assert re.fullmatch(rf"gradleak: error: bad\.json: .*{cause}.*\n", capsys.readouterr().err)


def test_a_diagnosis_keeps_its_fix_within_25_lines():
    finding = Finding(
        "host_growth", "x", notes=("word " * 2000,), fix="mend it.", chain=("a\nb",), ranks=tuple(range(999))
    )
    assert len(str(finding).splitlines()) == 25
    assert str(finding).endswith("Fix: mend it.")


def test_the_command_prints_a_report_and_writes_a_page_that_needs_no_network(capsys):
    assert main(["report", str(FORMAT_1), "--html", "page.html"]) == 0
    assert str(Report.load(FORMAT_1)) in capsys.readouterr().out
    page = Path("page.html").read_text(encoding="utf-8")
    for part in ("halted after 3 batches", "confirmed at step 3", "forecast: out of memory", "ctx.std =", "link back"):
        assert part in page
    assert not re.search(r"https?:|<script|<link|<img", page)


def test_users_text_stays_text(capsys):
    texts = dict.fromkeys(("summary", "source", "location", "fix", "phase", "device"), MARKUP)
    finding = Finding("tensor_growth", MARKUP, chain=(MARKUP, MARKUP), notes=(MARKUP,), **texts)
    report = Report([finding], checkpoint=MARKUP, history={"step": [1], f"live_functions/{MARKUP}": [1]})
    Path("odd.json").write_text(json.dumps(report.to_dict()))
    assert main(["report", "odd.json", "--html", "page.html"]) == 0
    page = Path("page.html").read_text(encoding="utf-8")
    assert ("<script" in page, "&lt;script&gt;" in page, "\x1b" in page + capsys.readouterr().out) == (
        False,
        True,
        False,
    )


@pytest.mark.parametrize(
    "arguments", [["missing.json"], ["."], ["r.json", "--html", "no/page.html"], ["r.json", "--html", "r.json"]]
)
def test_bad_paths_are_refused_and_nothing_is_lost(arguments, capsys):
    Path("r.json").write_text(edited())
    assert main(["report", *arguments]) == 2
    assert arguments[-1] in capsys.readouterr().err
    assert Report.load("r.json").halted
