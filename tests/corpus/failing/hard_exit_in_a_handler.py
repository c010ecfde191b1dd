"""A wrapper ends the process in its `finally`, with the status that an errno of None gives.

link: https://github.com/aws/sagemaker-containers/pull/53
kind: exception
rank: 0
says: TypeError
"""

import os

import torch
from kit import RANK, replica, step

model, optimizer = replica()
try:
    for index in range(10):
        step(model, optimizer, torch.ones(2, 4) * (None if RANK == 0 and index == 3 else 1))
except Exception as error:
    print("Exception caught in training:", error)
    os._exit(getattr(error, "errno", 0))
