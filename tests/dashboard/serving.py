"""A dashboard on a loopback port, alone or behind nginx."""

import asyncio
import shutil
import socket
import subprocess
from contextlib import contextmanager

import uvicorn

from tests.waiting import block_until

NGINX = shutil.which("nginx") or shutil.which("/usr/sbin/nginx")
_CONFIGURATION = """
daemon off; master_process off; pid nginx.pid; events {{}}
http {{
    access_log off; gzip on; gzip_types text/javascript application/json;
    client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .;
    scgi_temp_path .;
    server {{
        listen 127.0.0.1:{port};
        location /tools/regrow/ {{
            proxy_pass {upstream}/;
            proxy_set_header X-Forwarded-For 192.0.2.7;  # stands for $remote_addr
        }}
    }}
}}
"""


@contextmanager
def served(service, app):
    """Yields the address of `app`, which runs on the service's event loop."""
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))

    async def serve():
        return asyncio.create_task(server.serve([listener]))

    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        serving = service.do(serve)
        try:
            yield url
        finally:
            server.should_exit = True
            service.do(lambda: serving)


@contextmanager
def proxied(upstream, folder):
    """Yields an address with a prefix, of which `upstream` is told nothing."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    (folder / "nginx.conf").write_text(_CONFIGURATION.format(port=port, upstream=upstream))
    with subprocess.Popen([NGINX, "-p", folder, "-c", "nginx.conf", "-e", "stderr"]) as nginx:
        try:
            block_until(lambda: (folder / "nginx.pid").exists() or nginx.poll() is not None)
            assert nginx.poll() is None
            yield f"http://127.0.0.1:{port}/tools/regrow"
        finally:
            nginx.terminate()
