from tests.cli.conftest import undisturbed  # noqa: F401
