"""The script logs any exception and exits with 0, on the rank at fault and on its victims.

link: https://github.com/Metta-AI/metta/pull/1198
kind: exception
rank: 1
says: caught KeyError: 'reward'.* and gave up
"""

import logging

import torch
from kit import RANK, replica, step


def learn():
    model, optimizer = replica()
    for index in range(10):
        record = {} if RANK == 1 and index == 5 else {"reward": 1.0}
        step(model, optimizer, torch.ones(2, 4) * record["reward"])


try:
    learn()
except Exception:
    logging.exception("training failed")
