from tests.cli.conftest import location, undisturbed  # noqa: F401
