"""The script names a network interface that these nodes do not have.

link: https://github.com/Megvii-BaseDetection/YOLOX/issues/139
kind: environment
says: GLOO_SOCKET_IFNAME to ib0
"""

import os

from kit import join

os.environ["GLOO_SOCKET_IFNAME"] = "ib0"
join()
