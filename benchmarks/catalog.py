"""Every workload: its size, who else runs it, and the figures that it is held to."""

from dataclasses import dataclass, field

RELEASE = "b5ae604"  # the commit that each `gain` is over
STREAMS = "workloads.streams"
PEER_MODULES = {
    "baseline": "peers.baseline",
    "casty": "peers.with_casty",
    "pykka": "peers.with_pykka",
    "dbos": "peers.with_dbos",
    "langgraph": "peers.with_langgraph",
}


@dataclass(frozen=True)
class Workload:
    name: str
    module: str
    size: int
    unit: str  # what its rate counts
    peers: dict[str, int] = field(default_factory=dict)  # and the size that each runs at
    floors: dict[str, float] = field(default_factory=dict)  # times a peer's rate
    ceilings: dict[str, float] = field(default_factory=dict)  # on its other measures
    gain: float = 1  # the floor on its rate, in times that of RELEASE
    small: int | None = None  # its size under `--instructions`, if it can be counted
    postgres: bool = False
    scales: bool = True  # its size is an amount of work, which `--scale` multiplies


def _actors(name, size, casty, pykka, over_baseline, over_casty, unit="messages", **more):
    peers = {"baseline": size, "casty": casty, "pykka": pykka, "erlang": size}
    floors = {"baseline": over_baseline, "casty": over_casty}
    return Workload(name, "workloads.actors", size, unit, peers, floors, **more)


def _steps(name, size, over_dbos, **more):
    peers = {"dbos": size, "langgraph": size}
    return Workload(name, "workloads.workflows", size, "steps", peers, {"dbos": over_dbos}, **more)


def _with_order(name):
    peers = {"dbos": 200}
    return Workload(name, "workloads.payloads", 200, "steps", peers, gain=2.5, small=100)


def _signals(name, size):
    return Workload(name, "workloads.signals", size, "signals", gain=5, small=size // 10)


def _on_both(name, size, unit, module="workloads.processes", **more):
    return [
        Workload(name, module, size, unit, **more),
        Workload(f"{name}_postgres", module, size, unit, postgres=True, **more),
    ]


def _pooled(name, module, size, unit, **more):
    return Workload(f"{name}_pooled", f"workloads.{module}", size, unit, postgres=True, **more)


def _limited(name, size, unit, **ceilings):
    postgres = name.endswith("_postgres")
    return Workload(
        name, "workloads.limits", size, unit, ceilings=ceilings, postgres=postgres, scales=False
    )


SUITES = {
    "core": [
        _actors("count", 1_000_000, 200_000, 200_000, 0.5, 2, small=20_000),
        _actors("ask", 200_000, 50_000, 20_000, 1, 2, small=5_000),
        _actors("pingpong", 500_000, 100_000, 50_000, 2.5, 5, small=20_000),
        _actors("ring", 500_000, 100_000, 50_000, 2.5, 5, small=20_000),
        _actors(
            "spawn",
            100_000,
            50_000,
            3_000,
            3,
            2,
            "actors",
            ceilings={"bytes_each": 1_500},
            gain=1.15,
            small=5_000,
        ),
        _steps("chain", 200, 25, gain=2.5, small=100),
        _steps("latency", 100, 3, ceilings={"commits_a_step": 1.05}, gain=1.3, small=200),
        _steps("fanout", 500, 30, gain=2, small=500),
        Workload("import_time", "workloads.importing", 5, "", ceilings={"cost": 1.3}, scales=False),
    ],
    "realistic": [
        _with_order("chain_struct"),
        _with_order("chain_pydantic"),
        Workload("chain_awaiting", "workloads.workflows", 200, "steps", {"dbos": 200}, small=100),
        Workload(
            "latency_awaiting",
            "workloads.workflows",
            100,
            "steps",
            {"dbos": 100},
            ceilings={"commits_a_step": 1.05},
            small=200,
        ),
        Workload("read_large", "workloads.durable", 20, "asks", gain=4, small=2),
        Workload("awaiting", "workloads.actors", 50_000, "messages", gain=1.3, small=2_000),
        Workload("actor_ask", "workloads.actors", 50_000, "asks", small=2_000),
        Workload("actor_ask_eager", "workloads.actors", 50_000, "asks", gain=4, small=2_000),
        _signals("signal_long_run", 5_000),
        _signals("signal_child", 10_000),
        Workload(
            "parked_runs",
            "workloads.workflows",
            100_000,
            "runs",
            ceilings={"grown_mb": 100},
            small=500,
            scales=False,
        ),
    ],
    "savina": [
        Workload("ping_pong", "workloads.savina", 40_000, "messages"),
        Workload("counting", "workloads.savina", 1_000_000, "messages"),
        Workload("fork_join_throughput", "workloads.savina", 10_000, "messages"),
        Workload("fork_join_create", "workloads.savina", 40_000, "actors", small=2_000),
        Workload("thread_ring", "workloads.savina", 100_000, "messages"),
        Workload("chameneos", "workloads.savina", 200_000, "meetings"),
        Workload("big", "workloads.savina", 20_000, "messages"),
        Workload("fibonacci", "workloads.savina", 75_025, "actors", gain=1.5, small=1_597),
        Workload("bounded_buffer", "workloads.savina", 1_000, "items"),
        Workload("bank_transactions", "workloads.savina", 50_000, "transfers"),
    ],
    "load": [
        Workload("ask_under_load", "workloads.actors", 500, ""),
        Workload("host_ticker", "workloads.actors", 500, "", ceilings={"p50_ms": 5}),
        Workload("restarts", "workloads.actors", 10_000, "restarts", small=500),
        Workload("churn", "workloads.actors", 100_000, "actors", ceilings={"grown_mb": 2}),
    ],
    "finding": [
        *_on_both("label_look_up", 500_000, "", "workloads.finding", ceilings={"cost": 1.5}),
        Workload("stored_schedules", "workloads.finding", 100_000, "", ceilings={"added_ms": 20}),
        Workload("delayed_runs", "workloads.finding", 100_000, "", ceilings={"grown_mb": 10}),
    ],
    "durable": [
        Workload("durable_ask", "workloads.durable", 1_000, "asks", small=200),
        Workload("durable_ask_many", "workloads.durable", 20_000, "asks", gain=1.5, small=5_000),
        Workload(
            "entities", "workloads.durable", 100_000, "entities", ceilings={"process_mb": 300}
        ),
        Workload(
            "commit_under_load",
            "workloads.durable",
            200,
            "",
            ceilings={"p99_ms": 25, "first_ms": 50},
        ),
        Workload("process_step", "workloads.workflows", 300, "steps", ceilings={"added_ms": 1}),
        Workload("outbox_start", "workloads.database", 200, "", ceilings={"p50_ms": 20}),
        Workload("recovery", "workloads.workflows", 10_000, "runs", small=200),
        Workload(
            "waiting_runs",
            "workloads.workflows",
            10_000,
            "",
            ceilings={"seconds": 1, "grown_mb": 100},
        ),
        Workload("long_run", "workloads.workflows", 5_000, "steps", small=500),
        Workload("replay", "workloads.workflows", 5_000, "steps", small=500),
    ],
    "processes": [
        Workload("fencing", "workloads.processes", 500, ""),
        Workload(
            "chain_postgres",
            "workloads.workflows",
            200,
            "steps",
            {"dbos": 200},
            {"dbos": 10},
            postgres=True,
        ),
        *_on_both("one_worker", 1_000, "steps"),
        *_on_both("two_worker", 1_000, "steps"),
        *_on_both("remote_ask", 300, ""),
        *_on_both(
            "subscribers", 10_000, "", "workloads.subscribers", ceilings={"p99_ms": 20, "cost": 1.2}
        ),
        *_on_both("takeover", 3, "", ceilings={"worst_ms": 1_000}, scales=False),
    ],
    "limits": [
        Workload("chain_limited", "workloads.limits", 200, "steps", small=100),
        # A cost of 1.43 is 70% of the speed, and one of 1.11 is 90% of the permitted rate.
        _limited("limit_cost", 200, "steps", cost=1.43),
        _limited("limit_cost_two", 200, "steps", cost=1.43),
        _limited("limit_reached", 100, "steps", cost=1.11),
        _limited("limit_reached_two", 100, "steps", cost=1.11),
        _limited("limit_reached_two_postgres", 100, "steps", cost=1.11),
        _limited("limit_backlog", 100_000, "runs", turns=1, process_mb=150),
        _limited("limit_step_backlog", 100_000, "runs", turns=1, process_mb=150),
    ],
    "encryption": [
        Workload("chain_encrypted", "workloads.encrypted", 200, "steps", small=100),
        # A cost of 1.25 is 80% of the speed.
        Workload("encryption_cost", "workloads.encrypted", 200, "steps", ceilings={"cost": 1.25}),
    ],
    "streams": [
        # 50 microseconds an item is 20,000 a second.
        *_on_both("stream_write", 100_000, "items", STREAMS, ceilings={"us_each": 50}),
        Workload("stream_write_thread", STREAMS, 100_000, "items", ceilings={"us_each": 50}),
        Workload("stream_write_process", STREAMS, 100_000, "items", ceilings={"us_each": 50}),
        *_on_both("stream_latency", 1_000, "", STREAMS, ceilings={"p99_ms": 20}),
        *_on_both("idle_readers", 1_000, "", STREAMS, ceilings={"cpu_percent": 2}, scales=False),
    ],
    "agents": [
        Workload(name, "workloads.agents", 200, "turns", ceilings={"stored_mb": 2, "growth": 1.5})
        for name in ("matched_turns", "agent_turns")
    ],
    "pooler": [
        _pooled("stream_latency", "streams", 1_000, ""),
        _pooled("chain", "workflows", 200, "steps", ceilings={"cost": 2}),
        _pooled("remote_ask", "processes", 100, ""),
        _pooled("takeover", "processes", 1, "", ceilings={"worst_ms": 16_000}, scales=False),
    ],
}
WORKLOADS = {workload.name: workload for suite in SUITES.values() for workload in suite}
