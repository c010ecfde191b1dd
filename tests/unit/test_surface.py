import subprocess
import sys

import clustersession as cs


def public(thing):
    return {name for name in dir(thing) if not name.startswith("_")}


def test_blocking_and_async_classes_offer_the_same():
    assert public(cs.Session) == public(cs.aio.Session)
    assert public(cs.Job) == public(cs.aio.Job)


def test_every_exported_error_is_a_cluster_error():
    exported = [getattr(cs, name) for name in cs.__all__]
    errors = [e for e in exported if isinstance(e, type) and issubclass(e, Exception)]
    assert all(issubclass(error, cs.ClusterError) for error in errors)
    assert cs.Timeout in errors
    assert issubclass(cs.Timeout, TimeoutError)


def test_heavy_libraries_are_not_imported_until_they_are_used():
    code = (
        "import sys, clustersession as cs, clustersession.frontends.cli.main;"
        "import clustersession.controller.server;"
        "cs.start, cs.aio.start, cs.report(step=1, loss=2);"
        "print(*{'torch', 'ray', 'pandas', 'numpy', 'asyncssh'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "\n"
