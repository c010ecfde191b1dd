"""The script expects more ranks than there are.

link: https://github.com/pytorch/pytorch/issues/8091
kind: hang
says: set WORLD_SIZE to 8, where it was given 3
"""

import os

from kit import join

os.environ["WORLD_SIZE"] = "8"
join()
