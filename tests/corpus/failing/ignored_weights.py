r"""A file that the script needs is in .gitignore.

link: https://github.com/ray-project/ray/issues/18279
kind: missing_file
says: ^scaler.pkl was not copied to node-0, since .gitignore has the rule `\*.pkl`
needs: copy
"""

import pickle
from pathlib import Path

scaler = pickle.loads(Path("scaler.pkl").read_bytes())
