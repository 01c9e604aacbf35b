"""Durable actors that keep their past: state machines, and event-sourced actors."""
