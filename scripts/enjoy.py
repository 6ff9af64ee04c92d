"""Watch a policy from --save-dir, with upstream's flags. Others go on to `a2c-ppo enjoy`."""

import argparse
import sys

from a2c_ppo_acktr.cli.main import main
from a2c_ppo_acktr.config.schema import Config

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--load-dir", default=Config.save_dir, help="the folder with <env>.pt")
    parser.add_argument("--env-name", default=Config.env_name, help="the environment")
    parser.add_argument("--seed", default=str(Config.seed), help="seed of the games")
    parser.add_argument("--non-det", action="store_true", help="sample actions")
    parser.add_argument("--video", metavar="F.mp4|F.gif", help="write this file; open no window")
    parser.add_argument("--log-interval", help="has no effect, as in upstream")
    given, flags = parser.parse_known_args()
    flags += ["--env-name", given.env_name, "--seed", given.seed]
    flags += ["--non-det"] if given.non_det else []
    flags += [] if given.video is None else ["--video", given.video]
    sys.exit(main(["enjoy", given.load_dir, *flags]))
