"""The frontier race: mIoU against milliseconds, for fcnkit and peers with the same labels.

Whatever it makes is kept in `trained/frontier/SET/`, and is made only if it is absent.
"""

import os

from benchmarks import TRAINED

os.environ.setdefault("NNCF_CI", "1")  # NNCF's own switch for its telemetry
os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")

FRONTIER = TRAINED / "frontier"
