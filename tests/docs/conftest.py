from tests.integration.conftest import _in_a_fresh_folder, home  # noqa: F401
