import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import click
import pytest
from rich.console import Console

from regrow.cli.demo import ledger, shop
from regrow.cli.demo.command import report

ORDERS = 50


def test_the_demo_is_killed_three_times_and_passes_its_audit(tmp_path):
    command = [sys.executable, "-m", "regrow", "demo", "--orders", "400"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    said = " ".join(done.stdout.split())
    assert said.count("kill -9") == 3
    assert "376 shipped, 24 declined and undone (4 of them refunded)" in said
    assert "The audit passed" in said
    assert done.stderr == ""


@pytest.fixture(scope="module")
def honest_shop(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shop")
    command = [sys.executable, "-m", shop.__name__, folder, str(ORDERS)]
    subprocess.run(command, check=True, capture_output=True)
    return folder


def charge_twice(folder):
    ledger.Ledger(shop.ledger_in(folder)).add(ledger.Entry("charge", 1, 507, "another key"))


def lose_a_refund(folder):
    lines = shop.ledger_in(folder).read_text().splitlines(keepends=True)
    shop.ledger_in(folder).write_text("".join(line for line in lines if "refund" not in line))


def in_the_store(sql):
    def tamper(folder):
        with closing(sqlite3.connect(shop.store_in(folder))) as database, database:
            database.execute(sql)

    return tamper


@pytest.mark.parametrize(
    ("tamper", "claim"),
    [
        (charge_twice, "nobody paid twice"),
        (lose_a_refund, "each shipped order is paid for"),
        (in_the_store("DELETE FROM runs WHERE id = 'order-13'"), "every order ended"),
        (in_the_store("DELETE FROM states WHERE key = 'tea'"), "stock is conserved"),
        (
            in_the_store("UPDATE call_changes SET changes = x'00' WHERE number = 1"),
            "every checksum",
        ),
    ],
)
def test_the_audit_fails_when_the_books_are_wrong(honest_shop, tmp_path, tamper, claim):
    folder = shutil.copytree(honest_shop, tmp_path / "shop")
    console = Console(record=True)
    report(folder, ORDERS, console)
    assert "FAILED" not in console.export_text()
    tamper(folder)
    with pytest.raises(click.ClickException) as failure:
        report(folder, ORDERS, console)
    assert failure.value.exit_code == 1
    assert f"FAILED {claim}" in console.export_text()
