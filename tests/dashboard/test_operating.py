"""An operator's main paths in Chromium: on PostgreSQL with two worker processes, behind nginx."""

import asyncio
import os
import shutil
from contextlib import ExitStack
from pathlib import Path

import pytest
from playwright.sync_api import expect

from regrow import Schedule
from tests.cli import office, shop
from tests.cli.office import ODD, Office
from tests.cli.support import listed, process
from tests.dashboard.serving import NGINX, proxied
from tests.dashboard.test_browser import browser, go, opened  # noqa: F401
from tests.waiting import block_until

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not (shutil.which("chromium") and NGINX), reason="no chromium or nginx"),
]


def test_a_private_dashboard_shows_and_steers_two_workers(browser, postgres_url, tmp_path):  # noqa: F811
    store, switch = ("--store", postgres_url), tmp_path / "on"
    with ExitStack() as stack:
        service = stack.enter_context(Office(postgres_url))
        log = stack.enter_context((tmp_path / "worker.log").open("w"))
        stack.enter_context(process("serve", "tests.cli.office:make", *store, stderr=log))

        def shards():  # on a thread, as Playwright has this one's event loop
            return [p["shards"] for p in service.do(asyncio.to_thread(listed, "tree", *store))]

        block_until(lambda: shards() == [128, 128])
        runtime = service.runtime
        service.do(office.fill(runtime))
        service.do(office.fail_forms(runtime, switch, 6, labels={"batch": "7"}))
        service.do(office.fail_forms(runtime, switch, 1, "other"))
        service.do(office.jam(runtime, switch, "hall", "123"))
        service.do(office.jam(runtime, switch, ODD, "x"))
        switch.touch()
        options = "--port", 0, "--token", "sesame", "--private"
        server = stack.enter_context(process("dashboard", *store, *options))
        upstream = server.stdout.readline().split()[-1].rstrip("/")
        url = stack.enter_context(proxied(upstream, tmp_path))
        page, faults = stack.enter_context(opened(browser, f"{url}/"))
        for path in (unlock, look, inspect, read_a_run, retry_and_cancel, redeliver, delete, lock):
            path(page, service)
        assert faults == []


def check(page, name):
    """Users' text is no markup, and nothing is wider than the screen, a phone's included."""
    assert page.locator("main img, main b, dialog img").count() == 0
    for width in (390, 1280):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width, name
        if folder := os.environ.get("REGROW_TEST_SCREENSHOTS"):
            page.screenshot(path=Path(folder, f"{name}-{width}.png"), full_page=True)


def tab(page, name):
    page.locator("#bar").get_by_role("link", name=name).click()


def confirm(page, button, receipt):
    dialog = page.locator("dialog")
    dialog.get_by_role("button", name=button).click()
    expect(dialog.get_by_role("status")).to_contain_text(receipt)
    check(page, button.split()[0].lower() + "-done")
    dialog.get_by_role("button", name="Close").click()


def unlock(page, service):
    page.get_by_label("Token").fill("open")
    page.get_by_role("button", name="Unlock").click()
    expect(page.get_by_role("alert")).to_contain_text("not this dashboard's token")
    check(page, "unlock")
    page.get_by_label("Token").fill("sesame")
    page.keyboard.press("Enter")
    expect(page.locator("#bar")).to_contain_text("2 processes")
    page.reload()
    expect(page.locator("#bar")).to_contain_text("2 processes")


def look(page, service):
    tab(page, "Topics")
    expect(page.locator("tr", has_text="laggard").locator(".figure")).to_have_text("3")
    check(page, "topics")
    service.do(service.runtime.schedule(Schedule("often", shop.pay, 0, every=0.5)))
    tab(page, "Schedules")
    expect(page.locator("tr", has_text="often").get_by_role("link")).to_have_count(3)
    expect(page.locator("tr", has_text="report <b>")).to_contain_text("stored")
    check(page, "schedules")
    page.get_by_role("link", name="often", exact=True).click()
    expect(page.get_by_label("Latest ticks").get_by_role("link").first).to_be_visible()
    service.do(service.runtime.unschedule("often"))
    check(page, "ticks")
    tab(page, "Limits")
    expect(page.get_by_label("desks")).to_contain_text("3 held · 2 waiting")
    check(page, "limits")
    page.get_by_role("link", name="acme").click()
    expect(page.locator(".matches")).to_have_text("3 runs match")


def inspect(page, service):
    async def hang():
        for _ in range(2):
            service.runtime.ref(shop.Rates, "/pricing/rates").tell(shop.Rates.hang)

    service.do(hang)
    tab(page, "Overview")
    page.get_by_role("link", name="rates").first.click()
    expect(page.locator("section.card")).to_have_count(2)
    expect(page.locator("main")).to_contain_text("Rates.hang at")
    check(page, "actor")
    service.do(
        lambda: service.runtime.entity(office.Printer, "lobby").ask(office.Printer.print, "/", "a")
    )
    go(page, "entities?kind=Printer&key=lobby")
    page.get_by_role("link", name="Inspect").click()
    page.get_by_role("link", name="Show attributes").click()
    expect(page.locator("main")).to_contain_text("state = Stock(")


def read_a_run(page, service):
    go(page, "run?id=talk")
    expect(page.get_by_label("Open questions").locator(".pill")).to_have_text(["queued", "awaited"])
    items = page.get_by_label("Streams").locator("tbody tr")
    expect(items.last).to_contain_text("line 59 <img")
    page.get_by_label("Streams").scroll_into_view_if_needed()
    expect(items.last).to_be_in_viewport()
    check(page, "run")
    page.get_by_role("link", name="First items").click()
    page.get_by_role("link", name="Next items").click()
    expect(items.first).to_contain_text("line 20 ")
    page.locator(".facts .chip").click()
    expect(page.locator(".matches")).to_have_text("6 runs match")


def retry_and_cancel(page, service):
    page.get_by_label("Group", exact=True).fill("acme")
    page.keyboard.press("Enter")
    expect(page.locator(".matches")).to_have_text("3 runs match")
    check(page, "runs")
    page.get_by_role("button", name="Cancel all").click()
    confirm(page, "Cancel 3 runs", "Sent the cancel to 3 runs.")
    expect(page.locator("tbody .pill")).to_have_text(["cancelled"] * 3)
    page.get_by_role("link", name="Remove the filter group acme").click()
    expect(page.locator(".matches")).to_have_text("6 runs match")
    go(page, "runs")
    expect(page.locator(".applied")).to_have_count(0)
    page.get_by_label("Label, as name=value").fill("batch=7")
    page.keyboard.press("Enter")
    expect(page.locator("tbody .pill")).to_have_text(["failed"] * 6)
    page.get_by_role("button", name="Retry all").click()
    expect(page.locator(".counted")).to_have_text('6 runs to retry (label "batch=7")')
    check(page, "retry-count")
    confirm(page, "Retry 6 runs", "Sent the retry to 6 runs.")
    expect(page.locator("tbody .pill")).to_have_text(["completed"] * 6)
    assert service.status("other-0") == "failed"


def redeliver(page, service):
    tab(page, "Dead letters")
    rows = page.get_by_label("Stored", exact=True).locator("tbody tr")
    expect(rows).to_have_count(4)
    check(page, "letters")
    rows.first.get_by_role("button", name="Redeliver").click()
    confirm(page, "Redeliver letter", "again")
    block_until(lambda: service.printed(ODD) == "x")
    rows.get_by_role("link", name="/Printer/hall").first.click()
    expect(page.locator(".applied")).to_have_count(1)
    page.get_by_role("button", name="Redeliver all").click()
    confirm(page, "Redeliver 3 dead letters", "Sent 3 dead letters again.")
    block_until(lambda: service.printed("hall") == "123")


def delete(page, service):
    go(page, "run?id=other-0")
    page.get_by_role("button", name="Delete").click()
    confirm(page, "Delete run", "has been deleted")
    expect(page.locator("h1")).to_have_text("Runs")
    tab(page, "Audit")
    expect(page.locator("tr", has_text="retry all")).to_contain_text("6 matched, 6 sent")
    expect(page.locator("tr", has_text="retry all")).to_contain_text("dashboard (192.0.2.7)")
    check(page, "audit")
    page.locator("tr", has_text="retry all").get_by_role("link", name="Its commands").click()
    expect(page.locator("tbody strong")).to_have_text(["retry"] * 6)


def lock(page, service):
    page.get_by_role("button", name="Lock").click()
    expect(page.get_by_role("button", name="Unlock")).to_be_visible()
    expect(page.locator("tr")).to_have_count(0)
