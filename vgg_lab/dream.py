"""python -m vgg_lab.dream"""

from vgg_lab.cli.main import main

if __name__ == "__main__":
    main("dream")
