import csv
import json
import re
import xml.etree.ElementTree as ElementTree

import pytest
from browser import open_page
from click.testing import CliRunner
from markdown_it import MarkdownIt
from stored_runs import case, run

from kbuild.bench import figures, history, report, store
from kbuild.bench.results import CaseResult, Measurement
from kbuild.cli import cli
from kbuild.errors import UsageError

HOSTILE = [
    "</script><img src=x onerror=alert(1)>",
    '" onmouseover="alert(1)',
    '=HYPERLINK("x")',
    "@SUM(1) | **bold** `tick` [a](b) $x$",
    "+1 {{ 7 * 7 }} \\| &amp;",
]


def kbuild(*arguments):
    return CliRunner().invoke(cli, list(map(str, arguments)), catch_exceptions=False)


def demo(**fields):
    return run(
        case("pad[n=1]", 10, 40, size=1e5, bytes=1e5),
        case("pad[n=2]", 100, 500, size=1e6, bytes=1e6),
        case("pad[n=2]", 200, 200.5, stage="backward"),
        case("sort[n=1]", 30, 10, size=10),
        case("sort[n=2]", 60, size=20),
        **fields,
    )


def test_a_loss_is_shown_as_plainly_as_a_win(tmp_path):
    store.save(tmp_path, [demo()])
    lines = {line.split("  ")[0]: line for line in kbuild("report", tmp_path).stdout.splitlines()}
    assert re.search(r"rival.*[34]\.\d\dx \(3\.9\d to 4\.0\d\) +win +50%", lines["pad[n=1]"])
    assert re.search(r"0\.33x \(0\.33 to 0\.3\d\) +LOSS", lines["sort[n=1]"])
    assert "tie" in lines["pad[n=2] backward"]
    assert "2 won, 1 tied, 1 lost, 1 without a peer; 1.61x" in (tmp_path / "report.md").read_text()
    rows = list(csv.DictReader((tmp_path / "report.csv").open()))
    assert len(rows) == 9
    assert float(rows[0]["speedup_low"]) < float(rows[0]["speedup"]) == pytest.approx(4, rel=0.01)


def test_one_call_of_a_slow_peer_has_no_interval_and_decides_only_a_wide_gap():
    wide, narrow = case("a", 10, 500), case("b", 10, 15)
    for each in (wide, narrow):
        del each.backends[1].samples[1:]
    assert "no interval" in figures.factor(figures.speedup(wide))
    assert [figures.outcome(each) for each in (wide, narrow)] == ["win", "tie"]


def test_targets_are_compared_only_on_the_same_hardware():
    runs = [
        run(case("pad", 100), target="torch-a"),
        run(case("pad", 150), target="torch-b"),
        run(case("pad", 10), target="torch-c", hardware="Other CPU"),
    ]
    heading, table = report.text(history.gather(runs)).split("Targets on ")[1].split("\n", 1)
    assert heading == "Some CPU"
    assert re.search(r"\(\+(49|50|51)%\)", table) and "torch-c" not in table


def test_history_follows_commit_dates_and_joins_the_shards_of_a_commit():
    runs = [
        run(case("pad", 30), commit="c" * 40, commit_date="2027-01-01T23:00:00-08:00"),
        run(case("pad", 10), case("gone", 1), commit="a" * 40, commit_date="2027-01-01T00:00:00+00:00"),
        run(case("sort", 5), commit="c" * 40, commit_date="2027-01-01T23:00:00-08:00"),
        run(case("pad", 20), commit="b" * 40, commit_date="2027-01-02T01:00:00+00:00"),
    ]
    (series,) = history.gather(runs)
    assert [point.label for point in series.points] == ["aaaaaaaa", "bbbbbbbb", "cccccccc"]
    assert [each.name for each in series.run.cases] == ["pad", "sort"]
    assert re.findall(r"<title>(\w{8}): ", report.html([series])) == ["aaaaaaaa", "bbbbbbbb", "cccccccc"]


def test_a_long_history_marks_the_commit_that_changed_the_time():
    runs = [
        run(
            case("pad", 10 if index < 333 else 20, seed=index),
            commit=f"{index:08}",
            commit_date=f"{1000 + index}-01-01",
        )
        for index in range(1000)
    ]
    assert "<title>00000333: " in report.html(history.gather(runs))


def hostile_run():
    cases = [case(name, 10, 20, operator=HOSTILE[0], size=index + 1) for index, name in enumerate(HOSTILE)]
    for each in cases:
        each.backends[1].backend = each.name
        each.backends.append(Measurement(backend="x", role="peer", status="error", detail=each.name))
    cases.append(
        CaseResult(name="\x1b[2Jnew\nline", operator="o", device="cpu", status="error", detail=HOSTILE[0])
    )
    return run(*cases, project=HOSTILE[0], hardware=HOSTILE[1])


def test_names_stay_text_in_markdown_csv_svg_and_the_terminal(tmp_path):
    store.save(tmp_path, [hostile_run()])
    assert "\x1b" not in kbuild("report", tmp_path, "--plots").stdout
    tokens = MarkdownIt().enable("table").parse((tmp_path / "report.md").read_text())
    inline = [child for token in tokens for child in token.children or ()]
    assert set(HOSTILE) <= {child.content for child in inline}
    assert not {child.type for child in inline} & {"html_inline", "link_open", "image"}
    cells = [cell for row in csv.reader((tmp_path / "report.csv").open()) for cell in row]
    assert "'" + HOSTILE[2] in cells
    assert not [cell for cell in cells if cell.startswith(("=", "+", "-", "@"))]
    (plot,) = (tmp_path / "plots").iterdir()
    assert not [node for node in ElementTree.parse(plot).iter() if node.tag.endswith(("img", "script"))]


def test_the_page_filters_fits_a_phone_and_keeps_names_as_text(tmp_path):
    store.save(tmp_path / "a", [demo(), demo(target="py312-torch2.13-cpu-wheel")])
    store.save(tmp_path / "b", [hostile_run()])
    kbuild("report", tmp_path)
    with open_page((tmp_path / "report.html").as_uri(), viewport={"width": 360, "height": 740}) as page:

        def shown():
            return [row.get_attribute("data-name") for row in page.locator(".case:visible").all()]

        assert set(HOSTILE) < set(shown())
        assert page.locator("img, [onmouseover]").count() == 0
        assert page.evaluate("performance.getEntriesByType('resource').length") == 0
        page.locator(".case summary").first.click()
        assert "peak" not in page.locator(".case[open] table").inner_text()
        assert page.evaluate("document.documentElement.scrollWidth") <= 360

        page.select_option("[name=outcome]", "loss")
        assert shown() == ["sort[n=1]"] * 2
        assert page.locator("figure:visible").count() == 2
        assert page.locator(".wide tr[data-name]:visible").count() == 1
        page.select_option("[name=series]", "py312-torch2.13-cpu-wheel on Some CPU")
        assert shown() == ["sort[n=1]"]
        page.select_option("[name=outcome]", "")
        page.fill("[name=search]", "N=2 PAD")
        assert shown() == ["pad[n=2]", "pad[n=2] backward"]
        page.select_option("[name=stage]", "backward")
        assert shown() == ["pad[n=2] backward"]
        page.select_option("[name=operator]", "sort")
        assert page.inner_text("output") == "0 of 16 cases"

        background = "getComputedStyle(document.body).backgroundColor"
        light = page.evaluate(background)
        page.emulate_media(color_scheme="dark")
        assert page.evaluate(background) != light


def test_results_of_format_1_open_with_a_bom_crlf_and_unknown_keys(tmp_path):
    backend = {"backend": "mine", "role": "ours", "samples": [1, 2.5, 3], "later": 1}
    cases = [{"name": "a", "operator": "a", "device": "cpu", "backends": [backend]}]
    text = json.dumps({"format": 1, "runs": [{"devices": {"cpu": {"name": "x"}}, "cases": cases}]}, indent=1)
    (tmp_path / "results.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert store.load(tmp_path)[0].cases[0].backends[0].time == 2.5
    assert "2.50 µs" in kbuild("report", tmp_path).stdout


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"format": 2}', "Upgrade kbuild"),
        (b'{"format": 1, "runs": [', "not a results file"),
        (b'{"format": 1, "targets": []}', "missing required field `runs`"),
        ("{}".encode("utf-16"), "UTF-8"),
        (b'{"x":' + b"[" * 100_000, "not a results file"),
        (
            b'{"format":1,"runs":[{"cases":[{"name":"a","operator":"a","device":"cpu",'
            b'"backends":[{"backend":"b","role":"ours","samples":[0]}]}]}]}',
            "samples",
        ),
    ],
    ids=["newer", "cut short", "manifest", "utf-16", "nested", "zero time"],
)
def test_unreadable_results_name_the_cause(tmp_path, content, message):
    (tmp_path / "results.json").write_bytes(content)
    with pytest.raises(UsageError, match=message):
        store.load(tmp_path)
