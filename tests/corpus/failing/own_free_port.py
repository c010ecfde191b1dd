"""Each rank picks a free port of its own for the rendezvous.

link: https://github.com/pytorch/pytorch/issues/15638
kind: environment
says: set MASTER_PORT to
"""

import datetime
import os
import socket

from kit import join

with socket.create_server(("127.0.0.1", 0)) as probe:
    os.environ["MASTER_PORT"] = str(probe.getsockname()[1])
join(timeout=datetime.timedelta(seconds=2))
