"""A generated module, which is imported by name, is in .gitignore.

link: https://github.com/marin-community/marin/issues/3761
kind: missing_file
says: ^rpc/time_pb2.py was not copied
needs: copy
"""

import importlib

importlib.import_module("rpc.time_pb2")
