"""Races against stock pipelines, and checks too slow for the tests. Not shipped."""

import os
from pathlib import Path

# The peers send no telemetry either, so pay nothing for it. `CI` is OpenVINO's and NNCF's switch.
os.environ.setdefault("CI", "true")
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

TRAINED = Path(__file__).parent.parent / "trained"
