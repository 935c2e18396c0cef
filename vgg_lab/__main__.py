"""vgg-lab COMMAND"""

import runpy
import sys

from vgg_lab import __version__
from vgg_lab.cli import COMMANDS
from vgg_lab.utils.errors import suggest_match


def main() -> None:
    command = sys.argv[1] if len(sys.argv) > 1 else "--help"
    if command == "--version":
        print(f"vgg-lab {__version__}")
    elif command in ("--help", "-h"):
        print("usage: vgg-lab COMMAND [key=value ...]\n")
        print("\n".join(f"  {name:<12}{summary}" for name, summary in COMMANDS.items()))
        print("\n`vgg-lab COMMAND --help` explains one. `python -m vgg_lab.COMMAND` is the same.")
    elif (module := command.replace("-", "_")) in COMMANDS:
        del sys.argv[1]
        runpy.run_module(f"vgg_lab.{module}", run_name="__main__")
    else:
        hint = suggest_match(command, COMMANDS)
        sys.exit(f"Error: there is no command {command}.{hint} See --help.")


if __name__ == "__main__":
    main()
