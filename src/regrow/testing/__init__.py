"""Tests in virtual time, under faults that a seed repeats, and chaos in real time."""

from regrow.testing.chaos import Chaos, Kill
from regrow.testing.explorer import explore, explore_crashes
from regrow.testing.fakes import Call, Fake, Probe
from regrow.testing.faults import Fault
from regrow.testing.idle import until_idle
from regrow.testing.process import Process
from regrow.testing.simulation import inject, simulate
from regrow.testing.standstill import Standstill

__all__ = [
    "Call",
    "Chaos",
    "Fake",
    "Fault",
    "Kill",
    "Probe",
    "Process",
    "Standstill",
    "explore",
    "explore_crashes",
    "inject",
    "simulate",
    "until_idle",
]
