"""Training is over, and rank 0 cannot exit, since its logger's thread was never told to stop.

link: https://github.com/facebookresearch/fairseq/issues/4619
kind: hang
rank: 0
"""

import os
import queue
import threading

if os.environ["RANK"] == "0":
    threading.Thread(target=queue.Queue().get, name="logger").start()
print("done training")
