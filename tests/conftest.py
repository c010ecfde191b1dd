import os

from hypothesis import HealthCheck, Phase, settings

from tests.isolation import leave_the_network

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    phases=[Phase.generate, Phase.shrink],
    suppress_health_check=list(HealthCheck),
    max_examples=int(os.environ.get("EXAMPLES", "100")),
)
settings.load_profile("seeded")


def pytest_configure():
    os.environ["HF_HUB_OFFLINE"] = "1"
    if "TESTBED_DIR" not in os.environ:  # the test bed is a closed network of its own
        leave_the_network()
