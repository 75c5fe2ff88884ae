"""`fuseplane serve`: an OpenAI-compatible server."""

import argparse
import os

from fuseplane.cli.flags import Parser, add_settings, read_settings
from fuseplane.config import EngineSettings
from fuseplane.log import configure_logging
from fuseplane.serving.settings import ServerSettings


def register(parser: Parser) -> None:
    add_settings(parser, {"server": ServerSettings, "engine": EngineSettings})


def run(args: argparse.Namespace) -> None:
    # A deployment that sets vLLM's variable, or whose secret has come out empty, must not come up open to all.
    keys = [os.environ[name] for name in ("FUSEPLANE_API_KEY", "VLLM_API_KEY") if name in os.environ]
    defaults = {"api_key": next(filter(None, keys), "")} if keys else {}
    if os.environ.get("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "").strip().lower() in ("1", "true"):
        defaults["allow_runtime_lora_updating"] = "true"
    own, engine = read_settings(args, ServerSettings, EngineSettings, defaults=defaults)
    settings = ServerSettings(**own)
    configure_logging()

    from fuseplane.serving.listener import listen

    with listen(settings) as listener:
        from fuseplane.serving.server import Server

        Server(settings, engine, listener).run()
