"""Train on a running Ray cluster, through its jobs API. This is `launch/submit.sh`."""

import argparse
import os

from megaflow.cli import add_recipe, exit_status
from megaflow.cli.commands import read_recipe


def main() -> int:
    parser = argparse.ArgumentParser("launch/submit.sh", description=__doc__)
    add_recipe(parser, "[--address=URL] [RECIPE] [key=value ...]")
    default = os.environ.get("RAY_API_SERVER_ADDRESS") or os.environ.get("RAY_ADDRESS") or "http://127.0.0.1:8265"
    parser.add_argument("--address", metavar="URL", default=default, help="of Ray's dashboard (default: %(default)s)")
    return exit_status(lambda: _run(parser.parse_intermixed_args()))


def _run(arguments: argparse.Namespace) -> int:
    config = read_recipe(arguments).accepted()

    from megaflow.jobs.submit import submit

    return submit(config, arguments.address)


if __name__ == "__main__":
    raise SystemExit(main())
