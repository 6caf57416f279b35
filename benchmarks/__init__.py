"""Races against stock pipelines, and checks too slow for the tests. Not shipped."""

from pathlib import Path

TRAINED = Path(__file__).parent.parent / "trained"
