"""python -m clustersession.rank [--serve]: one rank, or a fork server that becomes each rank."""

import logging
import os
import sys

from clustersession.model import debug
from clustersession.rank import forkserver, program, stores

if sys.path[0] == os.getcwd():
    del sys.path[0]
if "--serve" in sys.argv:
    forkserver.serve()
if debug.is_wanted():
    debug.log_to(logging.StreamHandler())
stores.bind_scripts_store()
program.run()
