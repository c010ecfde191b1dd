"""Rank 0 asks a question, and there is no terminal to answer it.

link: https://github.com/mlcommons/algorithmic-efficiency/issues/133
kind: exception
rank: 0
says: EOFError
"""

from kit import RANK, replica, step

model, optimizer = replica()
if RANK == 0:
    input("Enter your choice: ")
step(model, optimizer)
