import contextlib
import os

import pytest
from hypothesis import HealthCheck, Phase, settings

import clustersession as cs
from tests.isolation import leave_the_network, use_own_shared_memory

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
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each process compiles our code anew
    os.environ["GOMP_SPINCOUNT"] = "0"  # torch's idle threads would spin on a core that others need
    if not {"TESTBED_DIR", "KUBEBED_DIR"} & os.environ.keys():  # each bed is a closed network
        leave_the_network()
        use_own_shared_memory()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """A failure among processes is hard to read without what their sessions saw."""
    report = yield
    if report.failed and call.when == "call" and "CLUSTERSESSION_HOME" in os.environ:
        with contextlib.suppress(cs.ClusterError):
            for session in cs.sessions()[-3:]:
                events = session.events().tail(25)
                lines = (f"{e.time:%M:%S.%f} {e.message}" for e in events.itertuples())
                report.sections.append((f"events of {session.name}", "\n".join(lines)))
    return report
