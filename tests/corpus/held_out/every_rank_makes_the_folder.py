"""Every rank makes the run's folder, and only the first can.

link: https://github.com/huawei-bayerlab/marigold-v2/pull/7
kind: exception
rank: 1|2
says: FileExistsError
"""

import os
import time

from kit import RANK, join

time.sleep(0.5 * min(RANK, 1))
os.makedirs("runs/first")
join()
