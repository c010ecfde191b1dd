"""The port that the script insists on belongs to another run.

link: https://github.com/k2-fsa/snowfall/issues/152
kind: port_in_use
rank: 0
says: MASTER_PORT to 12354
"""

import os
import socket

from kit import RANK, join

other_run = socket.create_server(("", 12354)) if RANK == 0 else None
os.environ["MASTER_PORT"] = "12354"
join()
