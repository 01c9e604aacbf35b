"""`regrow dashboard`."""

import ipaddress
import socket
from contextlib import suppress

import click

from regrow.cli.options import read, store_option
from regrow.cli.output import say
from regrow.runtime.inspection.processes import workers


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family)
    except (OSError, TypeError, UnicodeError) as error:
        raise click.ClickException(
            f"The dashboard cannot listen on {host}, port {port}: {error}. Give another --host or "
            "--port."
        ) from None


@click.command()
@store_option
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option("--port", default=8765, type=click.IntRange(0, 65_535), show_default=True)
@click.option(
    "--token",
    envvar="REGROW_DASHBOARD_TOKEN",
    help="Let those who know this give commands. [env: REGROW_DASHBOARD_TOKEN]",
)
@click.option(
    "--private",
    is_flag=True,
    envvar="REGROW_DASHBOARD_PRIVATE",
    help="Ask for the token before showing anything. [env: REGROW_DASHBOARD_PRIVATE]",
)
def dashboard(store: str, host: str, port: int, token: str | None, private: bool) -> None:
    """Serve the dashboard. It is read-only unless it is given a token."""
    if private and token is None:
        raise click.UsageError("--private needs a token. Set REGROW_DASHBOARD_TOKEN or --token.")
    try:
        import uvicorn
        from starlette.middleware.trustedhost import TrustedHostMiddleware
        from starlette.types import ASGIApp

        from regrow.dashboard import Dashboard
    except ModuleNotFoundError as error:
        raise click.ClickException(
            f"The dashboard needs {error.name}: pip install starlette uvicorn"
        ) from None
    app: ASGIApp = Dashboard(store, token, private=private)
    read(store, workers)  # a mistyped store fails here, and not on the page
    with _listen(host, port) as listener:
        address, port = listener.getsockname()[:2]
        spelled = f"[{address}]" if ":" in address else address
        if ipaddress.ip_address(address).is_loopback:
            # Or any web site could read it, by pointing a name of its own at this address.
            names = ["localhost", "127.0.0.1", "[::1]", spelled, host]
            app = TrustedHostMiddleware(app, names, www_redirect=False)
        elif private:
            say("The token is sent as plain text, so put this address behind HTTPS.", err=True)
        else:
            say("Whoever can reach this address can read everything in the store.", err=True)
        say(f"The dashboard is at http://{spelled}:{port}/{'' if token else ' (read-only)'}")
        config = uvicorn.Config(app, log_level="warning", ws="none", timeout_graceful_shutdown=5)
        with suppress(KeyboardInterrupt):
            uvicorn.Server(config).run([listener])
