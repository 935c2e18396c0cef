"""python -m vgg_lab.check_data"""

from vgg_lab.cli.main import main

if __name__ == "__main__":
    main("check_data")
