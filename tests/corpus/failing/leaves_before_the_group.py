"""A rank with no shard of its own returns before `init_process_group`.

link: https://github.com/pytorch/pytorch/issues/52848
kind: hang
rank: 2
says: 2 ranks wait in init_process_group .*rank 2 has finished
"""

import sys

from kit import RANK, join

if not ["a.tar", "b.tar"][RANK::3]:
    sys.exit()
join()
