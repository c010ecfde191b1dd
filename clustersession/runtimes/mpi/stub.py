"""What an MPI daemon starts in a rank's place. It hands its variables to the rank's agent, and
exits when the rank has finished. It runs by its path, and imports nothing of ours.
"""

import json
import os
import signal
import socket

if __name__ == "__main__":
    # mpirun then takes a moment to end it, in which a rank that called MPI_Abort is seen to exit.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    folder = os.environ["CLUSTERSESSION_RANK_" + os.environ["OMPI_COMM_WORLD_RANK"]]
    with socket.socket(socket.AF_UNIX) as agent:
        agent.connect(f"{folder}/stub.sock")
        agent.sendall(json.dumps(dict(os.environ)).encode() + b"\n")
        agent.recv(1)
