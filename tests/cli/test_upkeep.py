import sqlite3
from contextlib import closing

import pytest

from tests.cli import shop
from tests.cli.support import Service, listed, regrow

YES = '{"approved": true}'


def ids(store):
    return {run["id"] for run in listed("runs", "--store", store)}


@pytest.mark.slow
def test_a_backup_of_a_live_store_is_sound_and_replaces_nothing(location, tmp_path):
    backup = tmp_path / "last night.db"
    with Service(location) as service:
        service.fill()
        assert "6 runs and 2 stored states" in regrow("backup", backup, "--store", location).stdout
        assert regrow("verify", "--store", location).stdout == "The store is sound.\n"
    assert "already exists" in regrow("backup", backup, "--store", location, code=1).stderr
    assert listed("verify", "--store", backup) == []
    assert listed("runs", "--store", backup) == listed("runs", "--store", location)


def test_copy_moves_a_stopped_store_to_postgresql_with_all_that_waits(store, postgres_url):
    with Service(store) as service:
        service.fill()
        assert "in use" in regrow("copy", store, postgres_url, code=1).stderr
        assert "no store" in regrow("runs", "--store", postgres_url, code=1).stderr
    regrow("signal", "order-17", "decision", YES, "--store", store)
    assert "Copied 6 runs" in regrow("copy", store, postgres_url).stdout
    assert "not empty" in regrow("copy", "--store", store, postgres_url, code=1).stderr
    with Service(postgres_url) as service:
        assert service.result(shop.approve, "order-17") == "tea: True"
    assert listed("audit", "--store", postgres_url)[0]["outcome"] == "taken"
    assert listed("state", "Inventory", "tea", "--store", postgres_url)["mail"]


@pytest.mark.slow
def test_a_live_service_prunes_what_has_ended_and_nothing_else(location):
    prune = "prune", "--store", location, "--older-than"
    with Service(location) as service:
        service.fill()
        assert "Deleted 0 runs" in regrow(*prune, "1 day").stdout
        assert "Would delete 3 runs, 1 dead letter" in regrow(*prune, "0", "--dry-run").stdout
        assert "Deleted 3 runs, 1 dead letter" in regrow(*prune, "0").stdout
    assert ids(location) == {"order-17", "stuck-one", "stuck-one~1.1"}
    assert listed("entities", "--store", location)[0]["count"] == 2
    [record] = listed("audit", "--store", location)
    assert (record["action"], record["outcome"]) == ("prune", "taken")


def test_pruning_a_stopped_store_spares_a_run_whose_retry_waits(location):
    with Service(location) as service:
        service.start(shop.pay, "retried", 2)
        service.start(shop.pay, "left", 2)
    regrow("retry", "retried", "--store", location)
    assert "Deleted 1 run," in regrow("prune", "--older-than", "0s", "--store", location).stdout
    assert ids(location) == {"retried"}
    assert [each["action"] for each in listed("audit", "--store", location)] == ["prune", "retry"]


def test_a_signal_that_a_failed_run_kept_for_its_retry_is_pruned_with_it(store):
    with Service(store) as service:
        service.start(shop.approve, "late", "tea")
        regrow("signal", "late", "other", "--store", store)
    with closing(sqlite3.connect(store)) as database, database:
        database.execute("update runs set status = 'failed', ended = updated")
        database.execute("delete from mail")  # the timer of its deadline
    assert listed("audit", "--store", store)[0]["outcome"] == "queued"
    assert "Deleted 1 run," in regrow("prune", "--older-than", "0s", "--store", store).stdout
    assert [each["action"] for each in listed("audit", "--store", store)] == ["prune"]
