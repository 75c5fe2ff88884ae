"""The `fuseplane` command. Nothing heavy is imported until a command runs."""

import os
import sys
from collections.abc import Collection, Sequence
from importlib import import_module

from fuseplane.cli.flags import Parser
from fuseplane.errors import FuseplaneError, SettingsError
from fuseplane.version import __version__

# Each has a module, whose `register` adds its flags and whose `run` runs it.
_COMMANDS = {
    "generate": "complete prompts, and exit",
    "chat": "talk to a model in the terminal",
    "serve": "serve OpenAI's API over HTTP",
    "run-batch": "answer a file of requests",
    "quantize": "save a quantised copy of a model, with or without calibration text",
    "bench": "measure latency or throughput, offline or of a server",
    "explain": "show the settings, kernels and fusions that a model gets on a platform, which need not be here",
    "tune": "time the kernels' tilings for a model's shapes on this GPU, and keep the fastest",
    "matrix": "print the support matrix of the installed backends",
    "backends": "list the platforms, and why each is chosen, skipped or broken",
    "check": "test all that a platform declares, offline and on random weights",
    "new-backend": "write a backend to start from, as a package in a new folder",
}


def make_parser(usable: Collection[str] = _COMMANDS) -> Parser:
    """It lists every command. Only those in `usable` are imported, and have their flags."""
    parser = Parser(prog="fuseplane", description="An LLM inference engine in which hardware is a plugin.")
    parser.add_argument("--version", action="version", version=f"fuseplane {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if name in usable:
            module = import_module(f"{__name__}.{name.replace('-', '_')}")
            command.set_defaults(run=module.run)
            module.register(command)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    words = sys.argv[1:] if argv is None else argv
    try:
        args = make_parser([word for word in words if word in _COMMANDS][:1]).parse_args(words)
        status: int = args.run(args) or 0
        sys.stdout.flush()
    except FuseplaneError as error:
        print(f"fuseplane: error: {error}", file=sys.stderr)
        return 2 if isinstance(error, SettingsError) else 1
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 130
    except BrokenPipeError:
        # The reader has left. Without this, Python's own last flush would complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return status
