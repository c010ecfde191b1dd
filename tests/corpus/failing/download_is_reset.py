"""One rank's download is reset, in a folder whose name suggests Ray, and in the words of a victim.

link: https://github.com/alexanderkroner/saliency/issues/13
kind: exception
rank: 1
says: ConnectionResetError
"""

import socket
from pathlib import Path

import torch.distributed as dist
from kit import RANK, join

Path("ray-tracing").mkdir(exist_ok=True)
Path(path := f"ray-tracing/gloo_{RANK}.py").write_text("socket.recv(1)")
join()
if RANK == 1:
    server = socket.create_server(("127.0.0.1", 0))
    download = socket.create_connection(server.getsockname())
    server.close()
    exec(compile(Path(path).read_text(), path, "exec"), {"socket": download})
dist.barrier()
