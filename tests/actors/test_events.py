"""Life-cycle events, dead letters and what is logged."""

import asyncio
import logging

import pytest

from regrow import Child, DefinitionError, Mailbox, Runtime, Supervisor
from tests.actors.support import Boom, Probe, crash, finish, launch, record, rest
from tests.waiting import simulated


async def test_a_subscriber_sees_a_whole_life_in_order():
    events = []
    runtime = Runtime(Supervisor("s", Child("a", Probe), max_restarts=1, restart="temporary"))
    runtime.subscribe(events.append)
    async with runtime:
        a = runtime.ref(Probe, "/s/a")
        for message in (Probe.fail, Probe.fail, Probe.ping):
            a.tell(message)
        await a.wait()
    assert [(event.kind, event.path, event.message) for event in events] == [
        ("started", "/s/a", None),
        ("started", "/s", None),
        ("crashed", "/s/a", "fail"),
        ("restarted", "/s/a", None),
        ("crashed", "/s/a", "fail"),
        ("gave_up", "/s", None),
        ("dead_letter", "/s/a", "ping"),
        ("stopped", "/s/a", None),
        ("stopped", "/s", None),
    ]
    assert isinstance(events[2].error, Boom) and events[6].reason == "/s/a has ended."
    assert events[0].time.tzinfo is not None


async def test_a_subscription_takes_only_its_kinds_and_nothing_once_cancelled(runtime):
    ref, events = await runtime.spawn(Probe), []
    subscription = runtime.subscribe(events.append, "crashed")
    await crash(ref)
    ref.kill()
    subscription.cancel()
    await crash(ref)
    assert [event.kind for event in events] == ["crashed"]


async def test_a_failing_subscriber_is_logged_and_harms_nobody(runtime, caplog):
    runtime.subscribe(lambda event: 1 / 0, ["crashed"])
    ref, events = await runtime.spawn(Probe), record(runtime, "crashed")
    await crash(ref)
    assert (len(events), await ref.ask(Probe.ping)) == (1, 2)
    assert "ZeroDivisionError" in caplog.text


def test_a_bad_subscription_is_refused():
    with pytest.raises(DefinitionError, match="Did you mean 'crashed'"):
        Runtime().subscribe(print, ["crash"])
    with pytest.raises(DefinitionError, match="plain function"):
        Runtime().subscribe(rest)


async def test_the_latest_thousand_dead_letters_are_kept_with_their_reasons():
    async with Runtime() as runtime:
        ref = await runtime.spawn(Probe, "a", mailbox=Mailbox(1, "drop_new"))
        for n in range(1_101):
            ref.tell(Probe.note, [], value=n)
    letters = runtime.dead_letters()
    assert [letter.kwargs["value"] for letter in letters] == list(range(101, 1_101))
    assert (letters[0].path, letters[0].message, letters[0].args) == ("/a", "note", ([],))
    assert letters[0].reason == "The mailbox of /a was full."


@simulated
async def test_a_crash_storm_becomes_a_count_and_hides_no_other_fault(caplog):
    async with Runtime() as runtime:
        ref, crashes = await runtime.spawn(Probe, "a"), record(runtime, "crashed")
        for _ in range(300):
            ref.tell(Probe.fail)
        ref.tell(Probe.fail, KeyError)
        await asyncio.sleep(11)
        await crash(ref)
    assert len(crashes) == 302
    assert [(each.exc_info or [each.message])[0] for each in caplog.records] == [
        *[Boom] * 5,
        KeyError,
        "more like these were not logged crashed=295",
        Boom,
    ]


async def test_a_storm_of_many_kinds_is_capped_too_and_counted_at_exit(caplog):
    async with Runtime() as runtime:
        ref = await runtime.spawn(Probe)
        for n in range(60):
            ref.tell(Probe.fail, type(f"Error{n}", (Exception,), {}))
        await ref.ask(Probe.ping)
    assert len(caplog.records) == 51 and caplog.messages[-1].endswith("crashed=10")


async def test_starts_and_stops_are_logged_only_at_debug_level(caplog):
    for level in (logging.INFO, logging.DEBUG):
        with caplog.at_level(level, "regrow"):
            async with Runtime(Child("a", Probe)):
                pass
    assert caplog.messages == ["started actor=/a", "stopped actor=/a"]


def test_with_no_logging_set_up_a_crash_shows_on_stderr():
    program = """
        import asyncio, logging, regrow

        class Till(regrow.Actor):
            async def told(self): raise KeyError("one")
            async def asked(self): raise IndexError("two")

        async def main():
            async with regrow.Runtime() as runtime:
                till = await runtime.spawn(Till, "till")
                till.tell(Till.told)
                asking = asyncio.create_task(till.ask(Till.asked))
                await asyncio.sleep(0)
                asking.cancel()

        asyncio.run(main())
        assert not logging.root.handlers and not logging.getLogger("regrow").handlers
    """
    code, out, err = finish(launch(program))
    assert (code, out, err.count("Traceback")) == (0, "", 2)
    for name, error in (("told", "KeyError: 'one'"), ("asked", "IndexError: two")):
        assert f"crashed actor=/till message={name}" in err and f"in {name}" in err and error in err
