"""``python main.py FLAGS`` is ``a2c-ppo train FLAGS``, with upstream's defaults."""

import sys

from a2c_ppo_acktr.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["train", "--default-preset", "upstream", *sys.argv[1:]]))
