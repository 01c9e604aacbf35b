"""A nightly ETL job as a graph: two extracts, a fallback, a condition, and a schedule."""

import asyncio
from datetime import datetime
from zoneinfo import ZoneInfo

import msgspec

from regrow import Graph, Rejected, Runtime, Schedule, step


class Sale(msgspec.Struct, frozen=True):
    currency: str
    amount: float


@step
async def extract_sales(night: datetime) -> list[Sale]:
    return [Sale("EUR", 120.0), Sale("USD", 80.0), Sale("EUR", 15.5)]


@step
async def fetch_rates(night: datetime) -> dict[str, float]:
    raise Rejected("the rates service has no figures for that night")


@step
async def last_known_rates(night: datetime) -> dict[str, float]:
    return {"EUR": 1.0, "USD": 0.9}


@step
def convert(sales: list[Sale], rates: dict[str, float]) -> float:  # a plain def runs in a thread
    return sum(sale.amount * rates[sale.currency] for sale in sales)


@step
async def load(night: datetime, total: float) -> str:
    print(f"loaded {total:.2f} EUR for {night:%Y-%m-%d}")
    return f"sales/{night:%Y-%m-%d}"


@step
async def drop(partition: str) -> None:
    print(f"dropped {partition}")


@step
async def is_first_of_month(night: datetime) -> bool:
    return night.day == 1


@step
async def monthly_report(partition: str) -> None:
    print(f"monthly report up to {partition}")


etl = Graph[datetime]("nightly_etl")
sales = etl.add("sales", extract_sales, etl.input)
rates = etl.add("rates", fetch_rates, etl.input, fallback=last_known_rates)
loaded = etl.add("load", load, etl.input, etl.add("convert", convert, sales, rates), undo=drop)
etl.add("report", monthly_report, loaded, when=etl.add("new month", is_first_of_month, etl.input))

nightly = Schedule("nightly", etl, Schedule.TICK, cron="30 2 * * *", zone="Europe/Paris")


async def main() -> None:
    print(etl.mermaid())
    async with Runtime(store=":memory:", schedules=[nightly]) as runtime:
        # The schedule starts a run each night. This is one more, for a night that is past.
        run = runtime.run(etl, "backfill")
        await run.execute(datetime(2026, 3, 14, 2, 30, tzinfo=ZoneInfo("Europe/Paris")))
        for record in await run.history():
            print(f"{record.name:16} {record.status}")


if __name__ == "__main__":
    asyncio.run(main())
