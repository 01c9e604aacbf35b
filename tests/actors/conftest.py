from tests.actors.support import no_internal_failures, script  # noqa: F401
