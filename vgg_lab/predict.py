"""python -m vgg_lab.predict"""

from vgg_lab.cli.main import main

if __name__ == "__main__":
    main("predict")
