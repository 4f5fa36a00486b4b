"""Parses the command line and runs a command."""

import argparse
from collections.abc import Sequence

import jaxattn
from jaxattn._cli import check, console, info
from jaxattn._cli.bench import command as bench

_COMMANDS = {"info": info, "check": check, "bench": bench}


def main(argv: Sequence[str]) -> int:
    """Returns the exit status: 0, or 1 if something failed. Bad arguments exit with 2."""
    parser = argparse.ArgumentParser(
        prog="python -m jaxattn", description="Inspect, verify and time jaxattn on this machine."
    )
    parser.add_argument("--version", action="version", version=f"jaxattn {jaxattn.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        description = module.__doc__ or ""
        module.add_arguments(commands.add_parser(name, help=description.partition("\n")[0], description=description))
    args = parser.parse_args(argv)
    try:
        return _COMMANDS[args.command].run(args)
    except console.UsageError as error:
        commands.choices[args.command].error(str(error))
