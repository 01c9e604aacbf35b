"""The pages in Chromium, served by uvicorn under a prefix. One tab does for all, to spare CPU."""

import asyncio
import shutil
import socket

import pytest
import uvicorn
from playwright.sync_api import expect, sync_playwright
from starlette.applications import Starlette
from starlette.routing import Mount

from regrow.dashboard import Dashboard
from tests.cli import shop
from tests.cli.support import Service, site

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="no chromium on the path")

MARKUP = "<img src=x> & <b>a/b?c=#d</b>"


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with Service(tmp_path_factory.mktemp("browser") / "shop.db") as service:

        async def older_runs():
            runs = (service.runtime.run(shop.pay, f"old-{n:02}") for n in range(55))
            await asyncio.gather(*(run.execute(0) for run in runs))

        service.do(older_runs)
        service.fill()
        service.start(shop.decline, MARKUP, MARKUP)
        service.inventory(MARKUP, shop.Inventory.spoil, MARKUP)
        service.crash(MARKUP)
        yield service


@pytest.fixture(scope="module")
def tab(service):
    app = Starlette(routes=[Mount("/ops", Dashboard(service.runtime, token="sesame"))])
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))

    async def serve():
        return asyncio.create_task(server.serve([listener]))

    with socket.create_server(("127.0.0.1", 0)) as listener, sync_playwright() as playwright:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/ops"
        serving = service.do(serve)
        try:
            browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
            page, faults = browser.new_page(), []
            page.set_default_timeout(60_000)
            expect.set_options(timeout=60_000)
            page.on("pageerror", faults.append)
            page.on("request", lambda sent: sent.url.startswith(url) or faults.append(sent.url))
            page.on("console", lambda said: "Policy" in said.text and faults.append(said.text))
            page.goto(url)
            yield page, faults
            browser.close()
        finally:
            server.should_exit = True
            service.do(lambda: serving)


@pytest.fixture
def page(tab):
    """No test may cause a script error, or a request to anywhere else."""
    page, faults = tab
    yield page
    assert faults == []


def go(page, address):
    page.evaluate("address => location.hash = address", f"#/{address}")


def test_the_overview_shows_counts_charts_and_the_live_tree(page, service):
    go(page, "")
    expect(page.locator(".tile", has_text="stuck")).to_have_text("stuck2")
    expect(page.get_by_role("img", name="Throughput: 59 runs ended")).to_be_visible()
    restarts = page.locator("tr", has_text="rates").locator("td").nth(2)
    expect(restarts).to_have_text("1")
    service.crash("again")
    expect(restarts).to_have_text("2")


def test_runs_are_paged_filtered_and_searched(page):
    rows = page.locator("tbody tr")
    page.get_by_role("link", name="Runs", exact=True).click()
    expect(rows).to_have_count(50)
    page.get_by_text("Next page").click()
    expect(rows).to_have_count(12)
    page.get_by_label("Workflow").select_option("pay")
    expect(rows).to_have_count(50)
    page.get_by_label("Search ids").fill("paid")
    expect(rows).to_have_count(2)
    expect(page.get_by_label("Search ids")).to_be_focused()
    page.locator(".chip", has_text="failed").click()
    expect(rows).to_have_count(1)
    rows.get_by_text("unpaid").click()
    expect(page.locator(".why")).to_contain_text(site("the charge"))


def test_a_graph_is_drawn_by_status_with_its_critical_path_and_its_attempts(page):
    go(page, "run?id=nightly")
    expect(page.locator(".node.good.critical .name")).to_have_text(
        ["first", "gate", "slow", "last"]
    )
    expect(page.locator(".node.hollow .name")).to_have_text("never")
    slow = page.locator(".call", has_text="slow")
    assert [slow.locator(f".span.{tone}").count() for tone in ("bad", "good")] == [1, 1]
    page.locator(".node", has_text="slow").click()
    expect(page.locator(".details")).to_contain_text("the bank hung up")


def test_users_text_stays_text_on_every_page(page):
    def shown(selector):
        expect(page.locator(selector, has_text=MARKUP).first).to_be_visible()
        assert page.locator("main img, main b").count() == 0
        return page.locator(selector, has_text=MARKUP).first

    go(page, "errors")
    shown("[aria-label='Crashes of actors'] td.wrap")
    shown("[aria-label='Failed runs'] a").click()
    shown(".why")
    go(page, "entities")
    shown("td a.mono").click()
    shown(".sticky pre")
    go(page, "dead-letters")
    shown("summary")


def test_a_signal_is_sent_once_its_token_and_its_type_are_right(page, service):
    def send(value, token):
        page.get_by_label("Value, as JSON").fill(value)
        page.get_by_label("Token").fill(token)
        page.get_by_text("Send signal").click()

    go(page, "run?id=order-17")
    page.get_by_role("button", name="Signal", exact=True).click()
    send('{"approved": true}', "guess")
    expect(page.get_by_role("status")).to_contain_text("not this dashboard's token")
    send('"yes"', "sesame")
    expect(page.get_by_role("status")).to_contain_text("refused the signal")
    send('{"approved": true}', "sesame")
    expect(page.locator(".heading .pill")).to_have_text("completed")
    assert service.result(shop.approve, "order-17") == "tea: True"
    page.get_by_text("Close").click()
    go(page, "audit")
    expect(page.locator("td .pill")).to_have_text(["taken", "refused"])


def test_a_mistyped_id_gets_a_suggestion(page):
    go(page, "run?id=nihgtly")
    expect(page.get_by_role("alert")).to_contain_text("Did you mean 'nightly'?")
