"""The pages in Chromium, served by uvicorn under a prefix. All share one browser, to spare CPU."""

import asyncio
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright
from starlette.applications import Starlette
from starlette.routing import Mount

from regrow.dashboard import Dashboard
from tests.cli import shop
from tests.cli.support import Service, site
from tests.dashboard import troubled
from tests.dashboard.serving import NGINX, proxied, served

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
def browser():
    with sync_playwright() as playwright:
        expect.set_options(timeout=60_000)
        yield (browser := playwright.chromium.launch(executable_path=shutil.which("chromium")))
        browser.close()


@contextmanager
def opened(browser, url):
    with browser.new_page() as page:
        faults = []
        page.set_default_timeout(60_000)
        page.on("pageerror", faults.append)
        page.on("request", lambda sent: sent.url.startswith(url) or faults.append(sent.url))
        page.on("console", lambda said: "Policy" in said.text and faults.append(said.text))
        page.goto(url)
        yield page, faults


@contextmanager
def mounted_tab(browser, service):
    app = Starlette(routes=[Mount("/ops", Dashboard(service.runtime, token="sesame"))])
    with served(service, app) as url, opened(browser, f"{url}/ops") as tab:
        yield tab


@pytest.fixture(scope="module")
def tab(browser, service):
    with mounted_tab(browser, service) as tab:
        yield tab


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


def troubled_service(store):
    service = Service(store)
    service.runtime = troubled.make(store)
    return service


@pytest.fixture(scope="module")
def crowded(tmp_path_factory):
    with troubled_service(tmp_path_factory.mktemp("crowded") / "shop.db") as service:
        runtime = service.runtime

        async def fill():
            await asyncio.gather(
                *(runtime.run(shop.pay, f"Old-{n:03}").execute(0) for n in range(120)),
                *(
                    runtime.entity(shop.Inventory, f"k{n:02}").ask(shop.Inventory.add, 1)
                    for n in range(60)
                ),
            )
            await runtime.entity(troubled.Reminder, MARKUP).ask(troubled.Reminder.arm, MARKUP)
            await runtime.entity(shop.Inventory, "k00").send(shop.Inventory.spoil, MARKUP)
            await troubled.fail(runtime.run(troubled.wide, "wide"))
            await troubled.fail(runtime.run(troubled.undone, "undone"))
            await runtime.run(troubled.long, "long").start()
            await runtime.run(troubled.backing_off, "backing-off").start()
            for _ in range(3):
                await troubled.crash(runtime, 59, "no rates")

        service.do(fill)
        yield service


@pytest.fixture
def busy(browser, crowded):
    with mounted_tab(browser, crowded) as (page, faults):
        yield page
        assert faults == []


@pytest.mark.slow
def test_a_list_pages_both_ways_and_back_restores_its_search_and_its_place(busy):
    box, first = busy.get_by_label("Search ids"), busy.locator("tbody a").first
    go(busy, "runs")
    box.fill(" oLD-")
    expect(busy.locator(".matches")).to_have_text("120 runs match")
    expect(busy.locator(".chip")).to_have_text(["all120", "completed120"])
    expect(first).to_contain_text("Old-")
    newest = first.text_content()
    busy.get_by_text("Next page").click()
    expect(first).not_to_have_text(newest)
    expect(first).to_be_in_viewport()
    busy.go_back()
    expect(busy.get_by_text("Next page")).to_be_in_viewport()
    busy.go_forward()
    expect(first).not_to_have_text(newest)
    busy.get_by_text("Previous page").click()
    expect(first).to_have_text(newest)
    box.fill("wide")
    expect(busy.locator(".matches")).to_have_text("1 run matches")
    go(busy, "runs?search=undone")
    expect(box).to_have_value("undone")
    busy.go_back()
    expect(box).to_have_value("wide")


@pytest.mark.slow
def test_under_the_pointer_a_list_says_that_it_is_paused_and_the_rest_goes_on(busy, crowded):
    crowded.start(shop.pay, "aimed-1", 0)
    go(busy, "runs?search=aimed")
    busy.get_by_role("link", name="aimed-1").hover()
    expect(busy.get_by_role("status")).to_contain_text("paused")
    busy.get_by_role("link", name="aimed-1").focus()
    crowded.start(shop.pay, "aimed-2", 0)
    expect(busy.locator(".matches")).to_have_text("2 runs match")
    expect(busy.locator("tbody a")).to_have_text(["aimed-1"])
    busy.mouse.move(0, 0)
    expect(busy.locator("tbody a")).to_have_text(["aimed-2", "aimed-1"])
    expect(busy.get_by_role("link", name="aimed-1")).to_be_focused()
    expect(busy.get_by_role("status")).to_have_count(0)


@pytest.mark.slow
def test_the_tree_leads_with_trouble_and_opens_and_equal_crashes_are_counted(busy):
    teams = busy.locator(".branch .name", has_text="team-")
    expect(teams.first).to_have_text("team-59")
    busy.get_by_role("link", name="20 more").click()
    expect(teams).to_have_count(60)
    busy.get_by_text("Show fewer").click()
    expect(teams).to_have_count(40)
    go(busy, "errors")
    expect(busy.locator("tr", has_text="no rates").locator(".figure")).to_have_text("\u00d73")


@pytest.mark.slow
def test_a_large_graph_opens_on_its_failure_and_lists_its_critical_path(busy):
    go(busy, "run?id=wide")
    expect(busy.locator(".details")).to_contain_text("out of paper")
    expect(busy.locator(".node.bad")).to_be_in_viewport()
    path = busy.get_by_label("Critical path").get_by_role("button")
    expect(path).to_have_count(500)
    path.first.click()
    expect(busy.locator(".details strong")).to_have_text("node-0")


@pytest.mark.slow
def test_a_lost_answer_is_no_refusal_and_the_signal_can_safely_be_sent_again(busy, crowded):
    go(busy, "run?id=undone")
    expect(busy.locator(".call", has_text="refund")).to_contain_text("undo")
    expect(busy.get_by_role("button", name="Retry")).to_have_count(0)
    go(busy, "run?id=long")
    expect(busy.locator(".why")).to_contain_text("waits for signal")
    busy.get_by_role("button", name="Signal", exact=True).click()
    expect(busy.get_by_label("Name", exact=True)).to_have_value("decision")
    busy.get_by_label("Value, as JSON").fill('{"approved": true}')
    busy.get_by_label("Token").fill("sesame")
    busy.route("**/api/order", lambda route: (route.fetch(), route.abort()), times=1)
    busy.get_by_text("Send signal").click()
    expect(busy.locator("dialog .receipt")).to_contain_text("may have gone through")
    assert crowded.result(troubled.long, "long") is True
    busy.get_by_text("Send signal").click()
    expect(busy.locator("dialog .receipt")).to_contain_text("has taken")


@pytest.mark.slow
def test_on_a_phone_nothing_is_off_the_screen_and_a_state_opens_in_sight(busy):
    busy.set_viewport_size({"width": 375, "height": 700})
    beyond = """() => [...document.querySelectorAll("td, .card, #bar a, input, select, .button")]
        .filter((each) => each.getBoundingClientRect().right > innerWidth).length"""
    for address, shown in {
        "": ".branch",
        "runs": ".matches",
        "errors": "[aria-label='Crashes of actors'] td",
        "dead-letters": "summary",
        "run?id=backing-off&call=1": ".details td",
        "run?id=wide": ".details",
        "entities?kind=Inventory": ".keys td",
    }.items():
        go(busy, address)
        expect(busy.locator(shown).first).to_be_visible()
        assert busy.evaluate(beyond) == 0, address
    busy.get_by_role("link", name="k45").click()
    expect(busy.locator(".sticky pre")).to_be_in_viewport()
    busy.locator(".chip", has_text="Reminder").click()
    busy.get_by_role("link", name=MARKUP).click()
    expect(busy.locator(".sticky tbody tr")).to_contain_text([MARKUP])
    expect(busy.locator(".sticky")).to_contain_text("every 1 h")
    assert (busy.evaluate(beyond), busy.locator("main img, main b").count()) == (0, 0)


@pytest.mark.slow
@pytest.mark.skipif(not NGINX, reason="no nginx")
def test_behind_a_proxy_it_shows_and_steers_two_workers_on_postgres(
    browser, postgres_url, tmp_path
):
    with (
        troubled_service(postgres_url) as one,
        troubled_service(postgres_url),
        served(one, Dashboard(postgres_url, token="sesame")) as upstream,
        proxied(upstream, tmp_path) as url,
        opened(browser, url) as (page, faults),
    ):
        one.start(shop.approve, "Order-17", "tea")
        expect(page.get_by_role("link", name="20 more")).to_have_count(2)
        page.get_by_role("link", name="20 more").first.click()
        expect(page.locator(".branch .name", has_text="team-")).to_have_count(120)
        one.do(
            lambda: one.runtime.entity(troubled.Reminder, "a").ask(troubled.Reminder.arm, "brew")
        )
        go(page, "entities?kind=Reminder&key=a")
        expect(page.locator(".sticky")).to_contain_text("brew")
        go(page, "runs?search=ORDER")
        expect(page.locator(".matches")).to_have_text("1 run matches")
        page.get_by_role("link", name="Order-17").click()
        page.get_by_role("button", name="Cancel").click()
        page.get_by_label("Token").fill("sesame")
        page.get_by_text("Cancel run").click()
        expect(page.locator(".heading .pill")).to_have_text("cancelled")
        assert faults == []
