"""This is the entry point of the `disagg` command."""

import signal


def main() -> None:
    handler = signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C within an import would print a traceback
    from disagg_cli.main import app

    signal.signal(signal.SIGINT, handler)
    app(prog_name="disagg")


if __name__ == "__main__":
    main()
