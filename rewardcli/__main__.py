"""The entry point of the `rewardcli` program."""

from rewardcli.cli import interrupts


def main() -> None:
    with interrupts.postponed():
        from rewardcli.cli import app

        app.main()


if __name__ == "__main__":
    main()
