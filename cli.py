#!/usr/bin/env python3
"""Runs fcnkit from a checkout: `python cli.py export fcn8s.pt`."""

import sys
from importlib.util import find_spec
from pathlib import Path

if __name__ == "__main__":
    missing = [name for name in ("numpy", "PIL", "typer", "onnx") if find_spec(name) is None]
    if missing:
        checkout = Path(__file__).resolve().parent
        print(
            f"error: this Python lacks {', '.join(missing)}. Install fcnkit's dependencies:\n"
            f'  "{sys.executable}" -m pip install -e "{checkout}[train,cpu]"\n'
            f'or, after `make demo` or `make test`, use "{checkout / ".venv/bin/python"}"',
            file=sys.stderr,
        )
        sys.exit(2)

    from fcnkit.cli import main

    main()
