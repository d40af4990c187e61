from pathlib import Path

import plain

ROOT = Path(__file__).parents[1]


def test_matches_the_data_beside_the_tests():
    assert plain.device_name() == (ROOT / "data" / "expected.txt").read_text().strip()


def test_reads_its_own_source():
    assert "device_name" in (ROOT / "plain" / "__init__.py").read_text()
