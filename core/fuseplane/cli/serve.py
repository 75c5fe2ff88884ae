"""`fuseplane serve`: an OpenAI-compatible server."""

import argparse
import os

from fuseplane.cli.flags import Commands, add_command, read_settings
from fuseplane.config import EngineSettings
from fuseplane.log import configure_logging
from fuseplane.serving.settings import ServerSettings


def register(commands: Commands) -> None:
    add_command(commands, "serve", "serve OpenAI's API over HTTP", {"server": ServerSettings}).set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    # A deployment that sets vLLM's variable must not come up open to all.
    key = os.environ.get("FUSEPLANE_API_KEY") or os.environ.get("VLLM_API_KEY")
    own, engine = read_settings(args, ServerSettings, EngineSettings, defaults={"api_key": key} if key else None)
    settings = ServerSettings(**own)
    configure_logging()

    from fuseplane.serving.listener import listen

    with listen(settings) as listener:
        from fuseplane.serving.server import Server

        Server(settings, engine, listener).run()
