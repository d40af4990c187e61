"""The catalogue, and the files that are made from other sources."""

import re
import runpy
import tomllib

import abi3info
from harness import REPOSITORY

from kbuild.advice import placeholders
from kbuild.catalogue import finding, kinds
from kbuild.versions import DATA


def test_the_troubleshooting_page_is_current():
    tool = runpy.run_path(str(REPOSITORY / "tools/write_troubleshooting.py"))
    assert tool["PAGE"].read_text("utf-8") == tool["page"](), "run tools/write_troubleshooting.py"


def test_every_fix_can_be_written_and_reached():
    for name, kind in kinds().items():
        for template in kind.fixes:
            facts = dict.fromkeys(placeholders(template), "7")
            assert finding(name, "", **facts).fix == template.format_map(facts), (name, template)


def test_every_kind_that_the_source_reports_is_in_the_catalogue():
    texts = (path.read_text("utf-8") for path in DATA.parent.rglob("*.py"))
    source = "".join(text for text in texts if re.search(r"from kbuild.(catalogue|audit|doctor)", text))
    assert set(re.findall(r'\b(?:finding|Refusal)\(\s*"([\w-]+)"', source)) <= kinds().keys()


def test_the_abi3_table_agrees_with_abi3info():
    added = {
        symbol.name: str(member.added) for symbol, member in (abi3info.FUNCTIONS | abi3info.DATAS).items()
    }
    table = tomllib.loads((DATA / "abi3.toml").read_text("utf-8"))
    ours = {name: version for version, names in table.items() for name in names.split()}
    assert len(ours) > 900
    assert ours.items() <= added.items()
