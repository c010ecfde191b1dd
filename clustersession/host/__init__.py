"""What this machine can tell us: its processes, CPUs, GPUs and private folders."""
