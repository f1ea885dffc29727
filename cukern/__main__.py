"""The command line."""

import argparse

from cukern import _demo, show_config


def _main() -> int:
    parser = argparse.ArgumentParser(prog="python -m cukern")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("demo", help="run attention on real activations, check it, and on a GPU time it")
    commands.add_parser("info", help="show versions, GPUs and the kernel cache")
    if parser.parse_args().command == "demo":
        return _demo.run()
    show_config()
    return 0


if __name__ == "__main__":
    raise SystemExit(_main())
