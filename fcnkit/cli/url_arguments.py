"""Refusing a URL where a path is expected, before any message or file name can repeat it."""

import inspect
import os
from collections.abc import Sequence

from fcnkit.core.errors import InputError
from fcnkit.core.urls import is_url, shown_name


def refuse_misplaced_urls(arguments: Sequence[str]) -> None:
    urls = [each for each in arguments if is_url(each) and not os.path.lexists(each)]
    if urls and arguments[0] == "predict":
        for source in _predict_inputs(arguments[1:]):
            if source in urls:
                urls.remove(source)
    if urls:
        raise InputError(
            f"{shown_name(urls[0])} is a URL, which only `fcnkit predict MODEL URL` takes; "
            "give a file or a folder here"
        )


def _predict_inputs(arguments: Sequence[str]) -> list[str]:
    from fcnkit.cli.commands.predict import command

    parameters = inspect.signature(command).parameters.values()
    flags = [f"--{each.name.replace('_', '-')}" for each in parameters if each.default is False]
    positional, words = [], iter(arguments)
    for word in words:
        if not word.startswith("-"):
            positional.append(word)
        elif word == "-o" or (
            word.startswith("--") and "=" not in word and word not in [*flags, "--"]
        ):
            next(words, None)  # the option's value
    return positional[1:]  # after the model
