"""The script expects the flag of an older launcher.

link: https://github.com/skycrapers/TecoGAN-PyTorch/issues/31
kind: exit
says: required: --local_rank
"""

import argparse

parser = argparse.ArgumentParser()
parser.add_argument("--local_rank", type=int, required=True)
parser.parse_args()
