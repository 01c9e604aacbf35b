"""Tests in virtual time, under faults that a seed repeats, and chaos in real time."""

from regrow.testing.faults import Fault
from regrow.testing.process import Process
from regrow.testing.simulation import inject, simulate
from regrow.testing.standstill import Standstill

__all__ = ["Fault", "Process", "Standstill", "inject", "simulate"]
