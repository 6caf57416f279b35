from fcnkit.cli import options
from fcnkit.cli.printing import print_json
from fcnkit.report.tables import table


def command(model: options.Model, json: options.Json = False) -> None:
    """Show what a model file holds.

    Example: fcnkit inspect fcn8s.onnx
    """
    from fcnkit.workflows.inspect import inspect

    facts = inspect(model)
    if json:
        print_json(facts)
        return
    rows = [
        (key, _text(val))
        for key, val in facts.items()
        if val is not None and key not in ("palette", "held_out")
    ]
    print(table(rows, text_columns=2))


def _text(value: object) -> str:
    if isinstance(value, dict):
        return "; ".join(f"{key} {_text(item)}" for key, item in value.items())
    return ", ".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
