"""python -m vgg_lab.doctor"""

import argparse
import sys

if __name__ == "__main__":
    argparse.ArgumentParser(
        "python -m vgg_lab.doctor",
        description="Print the versions, the devices and the loader's throughput. Then train each "
        "model type for a few steps on every device, and compare it with the CPU. Saves nothing.",
        epilog="example: python -m vgg_lab.doctor > report.txt",
    ).parse_args()
    from vgg_lab.commands.doctor import run  # after --help, which should not wait for torch

    sys.exit(0 if run() else 1)
