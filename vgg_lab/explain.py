"""python -m vgg_lab.explain"""

from vgg_lab.cli.main import main

if __name__ == "__main__":
    main("explain")
