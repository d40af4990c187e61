"""Programs that kbuild runs in another interpreter: Python 3.8 and up, and never importing kbuild."""

from pathlib import Path

FOLDER = Path(__file__).parent
