import pytest

from regrow import Flow, RunStuck, step, workflow


async def test_no_key_of_an_argument_that_does_not_fit_is_logged(host, caplog):
    card = "-".join(["4111", "1111"])

    @step
    async def charge(amounts: dict[str, int]) -> None: ...

    @workflow
    async def job(flow: Flow) -> None:
        await charge({card: "x"})

    with pytest.raises(RunStuck, match="amounts"):
        await (await host.start(job)).result()
    assert "amounts" in caplog.text
    assert card not in caplog.text + str([vars(record) for record in caplog.records])
