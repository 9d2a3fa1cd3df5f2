import os
import sys

import params

if __name__ == "__main__":
    with open("ran", "a") as file:
        print(sys.argv[1], params.DT, os.environ["PDY"], file=file)
