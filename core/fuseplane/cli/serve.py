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
    # A deployment that sets vLLM's variable, or whose secret has come out empty, must not come up open to all.
    keys = [os.environ[name] for name in ("FUSEPLANE_API_KEY", "VLLM_API_KEY") if name in os.environ]
    defaults = {"api_key": next(filter(None, keys), "")} if keys else None
    own, engine = read_settings(args, ServerSettings, EngineSettings, defaults=defaults)
    settings = ServerSettings(**own)
    configure_logging()

    from fuseplane.serving.listener import listen

    with listen(settings) as listener:
        from fuseplane.serving.server import Server

        Server(settings, engine, listener).run()
