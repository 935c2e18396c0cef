"""python -m vgg_lab.report"""

from vgg_lab.launch.report import main

if __name__ == "__main__":
    main()
