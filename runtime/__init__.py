"""The scheduler, the watchdog, isolation, metrics, and the Runtime that assembles them."""
