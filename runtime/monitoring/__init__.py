"""Metrics, traces and alerts. Only `options` is imported until one of them is turned on."""
