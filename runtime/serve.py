"""Serves a bundle through a chat page, and OpenAI's and Anthropic's APIs."""

import logging
import os
import socket
import sys
from argparse import ArgumentParser
from collections.abc import Callable, Mapping
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from runtime.errors import DeltaportError, Parse, run_command
from runtime.terminal.options import add_model_options, describe_model, load_model, positive, use_utf8


def listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise DeltaportError(f"cannot listen on {host} port {port}: {error}. See --host and --port") from None


def log_requests() -> None:
    handler, logger = logging.StreamHandler(), logging.getLogger("runtime.server")
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)


def main(parse: Parse = ArgumentParser.parse_args, shelf: Callable[[], Mapping[str, Path]] | None = None) -> None:
    """Without a bundle, it serves those of the `shelf`, by their names."""
    use_utf8()
    if not (find_spec("starlette") and find_spec("uvicorn")):
        raise DeltaportError('the server needs the serve extra. In a clone of deltaport, run: pip install ".[serve]"')
    from runtime.server.access import Access
    from runtime.server.app import Server, create_app
    from runtime.server.limits import MAX_BODY, MAX_WAITING
    from runtime.server.models import IDLE_SECONDS, Models, Only, Shelf

    parser = ArgumentParser(prog="python -m runtime.serve", description=__doc__)
    add_model_options(parser, optional=bool(shelf))
    add = parser.add_argument
    add("--port", type=int, default=8000, metavar="N", help="0 takes a free one (default: %(default)s)")
    add("--host", default="127.0.0.1", help="any address but loopback needs an API key (default: %(default)s)")
    add("--api-key", metavar="KEY", help="the key that clients must send (default: $DELTAPORT_API_KEY)")
    add("--allow-origin", action="append", default=[], metavar="URL", help="let this web page call; may be repeated")
    add("--queue", type=positive, default=MAX_WAITING, metavar="N", help="waiting requests (default: %(default)s)")
    add("--max-body", type=positive, default=MAX_BODY >> 20, metavar="MIB", help="request size (default: %(default)s)")
    if shelf:
        add(
            "--idle",
            type=positive,
            default=IDLE_SECONDS,
            metavar="S",
            help="unload after S seconds (default: %(default)s)",
        )
    arguments = parse(parser)

    origins = tuple(origin.rstrip("/").lower() for origin in arguments.allow_origin)
    access = Access(arguments.host, arguments.api_key or os.environ.get("DELTAPORT_API_KEY"), origins)
    with listen(arguments.host, arguments.port) as listener:  # First, so that a busy port fails before the long load.
        if shelf and not arguments.bundle:
            load = partial(load_model, arguments)
            models: Models = Shelf(shelf, load, arguments.idle, arguments.context, arguments.image_tokens)
            print(f"Stored models: {', '.join(shelf()) or 'none yet'}", file=sys.stderr)
        else:
            models = Only(model := load_model(arguments))
            print(describe_model(model), file=sys.stderr)
        app = create_app(models, access, arguments.queue, arguments.max_body << 20)
        host = f"[{arguments.host}]" if ":" in arguments.host else arguments.host
        address = f"http://{host}:{listener.getsockname()[1]}"
        print(f"Chat at {address}", file=sys.stderr)
        print(f"Listening on {address}/v1", flush=True)
        log_requests()
        Server(app).run([listener])


if __name__ == "__main__":
    run_command(main)
