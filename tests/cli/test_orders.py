import getpass

import pytest

from regrow import RunCancelled
from tests.cli import shop
from tests.cli.support import Service, listed, regrow
from tests.waiting import block_until

YES = '{"approved": true}'


def outcomes(store, *id):
    return [(each["action"], each["outcome"]) for each in listed("audit", *id, "--store", store)][
        ::-1
    ]


def test_orders_reach_a_live_service_and_leave_a_record(location):
    def order(*args, code=0):
        return regrow(*args, "--store", location, "--wait", 60, code=code).output

    with Service(location) as service:
        for id in "abc":
            service.start(shop.approve, id, "tea")
        service.start(shop.pay, "d", 2)
        assert "has taken the pause" in order("pause", "a")
        assert service.status("a") == "paused"
        order("resume", "a")
        refusal = order("signal", "a", "decision", '{"approved": "maybe"}', code=1)
        assert "refused" in refusal and "approved" in refusal
        assert "refused" in regrow("why", "a", "--store", location).stdout
        assert "Did you mean 'decision'?" in order("signal", "a", "decison", YES)
        assert "has taken the signal" in order("signal", "a", "decision", YES)
        assert service.result(shop.approve, "a") == "tea: True"
        for action, id in (("cancel", "b"), ("abandon", "c")):
            order(action, id)
            with pytest.raises(RunCancelled):
                service.result(shop.approve, id)
        order("retry", "d")
        assert service.result(shop.pay, "d") == "charged"
        assert listed("dead-letters", "--store", location) == []
    assert outcomes(location, "a") == [
        *[("pause", "taken"), ("resume", "taken")],
        *[("signal", "refused"), ("signal", "refused"), ("signal", "taken")],
    ]
    assert outcomes(location)[-3:] == [
        ("cancel", "taken"),
        ("abandon", "taken"),
        ("retry", "taken"),
    ]
    assert listed("audit", "--store", location)[0]["by"].startswith(f"{getpass.getuser()}@")
    assert "ended without waiting for it" in regrow("show", "a", "--store", location).stdout


@pytest.mark.slow
def test_orders_to_a_stopped_service_are_carried_out_in_order_at_its_start(location):
    with Service(location) as service:
        service.start(shop.approve, "a", "tea")
        service.start(shop.approve, "b", "tea")
    for order in (
        *(["signal", "a", "decision", "-5"], ["signal", "a", "decision", YES]),
        ["abandon", "b"],
    ):
        assert "when the service starts" in regrow(*order, "--store", location).stdout
    assert "cancelled already" in regrow("pause", "b", "--store", location, code=1).stderr
    assert "Not taken yet: abandon" in regrow("why", "b", "--store", location).stdout
    with Service(location) as service:
        assert service.result(shop.approve, "a") == "tea: True"
        block_until(lambda: ("abandon", "stored") not in outcomes(location))
    assert [outcome for _, outcome in outcomes(location)] == ["refused", "taken", "taken"]
    assert listed("dead-letters", "--store", location) == []


def test_an_order_that_is_sure_to_be_refused_is_not_stored(store):
    with Service(store) as service:
        service.start(shop.pay, "done", 0)
    for order in ("pause", "resume", "cancel", "retry", "abandon", "signal"):
        args = [order, "done", *["decision"] * (order == "signal")]
        assert "is completed" in regrow(*args, "--store", store, code=1).stderr
    assert outcomes(store) == []


def test_a_signal_waits_through_a_pause_and_its_key_makes_a_repeat_harmless(store):
    signal = "signal", "a", "decision", YES, "--key", "mail-1", "--store", store, "--wait", "1min"
    with Service(store) as service:
        service.start(shop.approve, "a", "tea")
        regrow("pause", "a", "--store", store)
        regrow(*signal)
        assert service.status("a") == "paused"
        regrow("resume", "a", "--store", store)
        assert service.result(shop.approve, "a") == "tea: True"
        assert "has taken" in regrow(*signal).stdout


def test_json_comes_from_a_file_or_stdin_in_any_windows_spelling(store, tmp_path):
    text = '{\r\n "approved": true,\r\n "note": "très"\r\n}\r\n'
    (marked := tmp_path / "a decision.json").write_bytes(text.encode("utf-8-sig"))
    (wide := tmp_path / "wide.json").write_bytes(text.encode("utf-16"))
    with Service(store) as service:
        for id, given in enumerate([f"@{marked}", wide, "-", f"\ufeff{text}"]):
            service.start(shop.approve, str(id), "tea")
            regrow("signal", id, "decision", given, "--store", store, input=marked.read_bytes())
            assert service.result(shop.approve, str(id)) == "tea: True très"


@pytest.mark.parametrize(
    ("given", "complaint"),
    [
        ("yes", "double quotes"),
        ("True", "lower case"),
        (" ", "is empty"),
        ("@missing.json", "cannot be read"),
        ("missing.json", "cannot be read"),
        ("@/", "cannot be read"),
        ("[" * 200 + "]" * 200, "nested"),
        ("[" * 100_000, "nested"),
        ("9" * 10_000, "not JSON"),
        ("-", "not JSON"),
    ],
    ids=lambda text: text[:12],
)
def test_what_is_not_json_is_refused_before_the_store_is_opened(store, given, complaint):
    result = regrow("signal", "a", "decision", given, "--store", store, input=b"\xff", code=1)
    assert complaint in result.stderr
