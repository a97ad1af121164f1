"""Serves a bundle through OpenAI's and Anthropic's APIs."""

import logging
import os
import socket
import sys
from argparse import ArgumentParser
from importlib.util import find_spec

from runtime.errors import DeltaportError, run_command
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


def main() -> None:
    use_utf8()
    if not (find_spec("starlette") and find_spec("uvicorn")):
        raise DeltaportError('the server needs the serve extra. In a clone of deltaport, run: pip install ".[serve]"')
    from runtime.server.access import Access
    from runtime.server.app import Server, create_app
    from runtime.server.limits import MAX_BODY, MAX_WAITING

    parser = ArgumentParser(prog="python -m runtime.serve", description=__doc__)
    add_model_options(parser)
    add = parser.add_argument
    add("--port", type=int, default=8000, metavar="N", help="0 takes a free one (default: %(default)s)")
    add("--host", default="127.0.0.1", help="any address but loopback needs an API key (default: %(default)s)")
    add("--api-key", metavar="KEY", help="the key that clients must send (default: $DELTAPORT_API_KEY)")
    add("--allow-origin", action="append", default=[], metavar="URL", help="let this web page call; may be repeated")
    add("--queue", type=positive, default=MAX_WAITING, metavar="N", help="waiting requests (default: %(default)s)")
    add("--max-body", type=positive, default=MAX_BODY >> 20, metavar="MIB", help="request size (default: %(default)s)")
    arguments = parser.parse_args()

    origins = tuple(origin.rstrip("/").lower() for origin in arguments.allow_origin)
    access = Access(arguments.host, arguments.api_key or os.environ.get("DELTAPORT_API_KEY"), origins)
    with listen(arguments.host, arguments.port) as listener:  # First, so that a busy port fails before the long load.
        model = load_model(arguments)
        app = create_app(model, access, arguments.queue, arguments.max_body << 20)
        host = f"[{arguments.host}]" if ":" in arguments.host else arguments.host
        print(describe_model(model), file=sys.stderr)
        print(f"Listening on http://{host}:{listener.getsockname()[1]}/v1", flush=True)
        log_requests()
        Server(app).run([listener])


if __name__ == "__main__":
    run_command(main)
