"""The manual's Django project, under real servers with two workers."""

import os
import re
import socket
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from tests.test_manual import ROOT, blocks

pytestmark = pytest.mark.slow

PROJECT = {
    "shop/__init__.py": "",
    "shop/settings.py": """
SECRET_KEY, ALLOWED_HOSTS, ROOT_URLCONF, INSTALLED_APPS = "test", ["*"], "shop.urls", ["shop"]
DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "shop.db"}}
DEFAULT_AUTO_FIELD = "django.db.models.AutoField"
LOGGING = {
    "version": 1,
    "disable_existing_loggers": False,
    "handlers": {"console": {"class": "logging.StreamHandler"}},
    "root": {"handlers": ["console"], "level": "WARNING"},
}
""",
    "shop/models.py": """
from django.db import models

class Order(models.Model):
    status = models.TextField(default="new")
""",
    "shop/urls.py": """
from django.urls import path
from shop import views

urlpatterns = [path("orders", views.place), path("orders/<int:id>", views.outcome)]
""",
    "shop/wsgi.py": """
from django.core.wsgi import get_wsgi_application

application = get_wsgi_application()
import shop.flows
""",
}
GUNICORN = "gunicorn shop.wsgi --workers 2 --no-control-socket --bind fd://{}"
SERVERS = [
    GUNICORN,
    f"{GUNICORN} --preload --threads 4",
    "uvicorn shop.asgi:application --workers 2 --fd {}",
]


@pytest.mark.parametrize("command", SERVERS)
def test_the_manuals_project_ships_each_order_and_shuts_down_cleanly(command, tmp_path):
    import httpx

    (tmp_path / "shop").mkdir()
    shown = (text for _, text in blocks(ROOT / "docs/embedding.md"))
    named = {found[1]: text for text in shown if (found := re.match(r"# (\S+\.py)\n", text))}
    for name, text in (PROJECT | named).items():
        (tmp_path / name).write_text(text)
    with closing(sqlite3.connect(tmp_path / "shop.db")) as database:
        database.execute("CREATE TABLE shop_order (id INTEGER PRIMARY KEY, status TEXT)")
        with socket.create_server(("127.0.0.1", 0)) as listener:
            server = subprocess.Popen(
                [sys.executable, "-m", *command.format(listener.fileno()).split()],
                cwd=tmp_path,
                env={**os.environ, "DJANGO_SETTINGS_MODULE": "shop.settings"},
                pass_fds=[listener.fileno()],
                stderr=subprocess.PIPE,
                text=True,
            )
            url = f"http://127.0.0.1:{listener.getsockname()[1]}/orders"
        try:
            with httpx.Client(timeout=60, trust_env=False, headers={"connection": "close"}) as web:
                ids = [web.post(url).json()["id"] for _ in range(8)]
                assert [web.get(f"{url}/{id}").json() for id in ids] == [{"status": "shipped"}] * 8
        finally:
            server.terminate()
            log = server.communicate(timeout=60)[1]
            print(log)
        assert "Traceback" not in log
        assert database.execute("SELECT status FROM shop_order").fetchall() == [("shipped",)] * 8
