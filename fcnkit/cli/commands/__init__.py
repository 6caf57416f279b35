"""A file for each command. `fcnkit.cli.COMMANDS` lists them."""
