"""python -m vgg_lab.summary"""

from vgg_lab.cli.main import main

if __name__ == "__main__":
    main("summary")
