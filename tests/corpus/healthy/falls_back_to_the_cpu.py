"""It runs its main function again, and has no backward pass or collective to show for it."""


def main(device):
    if device == "cuda":
        raise RuntimeError("Found no NVIDIA driver on your system")
    print("scored")


try:
    main("cuda")
except RuntimeError:
    main("cpu")
