"""`walq dashboard`."""

import os
import secrets
import socket
from contextlib import suppress
from typing import Annotated

import typer

from ..errors import WalqError
from ..extras import require
from .common import open_client


def _listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise WalqError(f"cannot listen: {error.strerror}; choose another --port or --host") from None
    # Accepted sockets inherit this. Without it each response waits for a delayed acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def dashboard(
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(metavar="N", min=0, max=65535, help="0 takes any free port.")] = 8377,
    allow_host: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Another host name to answer to. May be repeated.")
    ] = None,
    read_only: Annotated[bool, typer.Option("--read-only", help="Refuse every change.")] = False,
) -> None:
    """Serve the web dashboard. The token is $WALQ_DASHBOARD_TOKEN, or else is made and printed in a link."""
    with require("dashboard"):
        import uvicorn
    from ..dashboard import create_app

    given = os.environ.get("WALQ_DASHBOARD_TOKEN")
    token = secrets.token_urlsafe(24) if given is None else given
    name = {"0.0.0.0": "127.0.0.1", "::": "[::1]"}.get(host, f"[{host}]" if ":" in host else host)
    with open_client() as client:
        client.storage.connect()
        app = create_app(client, token=token, read_only=read_only, hosts=[name, *(allow_host or ())])
        # An access log would record the token of each link that is followed.
        settings = uvicorn.Config(app, log_level="warning", access_log=False, server_header=False, ws="none")
        with _listen(host, port) as listener, suppress(KeyboardInterrupt):
            address = f"http://{name}:{listener.getsockname()[1]}/"
            print(f"{address}?token={token}" if given is None else address, flush=True)
            uvicorn.Server(settings).run([listener])
