import click
from click.testing import CliRunner

from vortex_rs.cli._common import Commands
from vortex_rs.cli._progress import progress


def shown_by(body):
    group = Commands(commands=[click.Command("work", callback=body)])
    result = CliRunner().invoke(group, ["work"], catch_exceptions=False)
    assert result.stdout == ""
    return result.stderr.splitlines()


def test_the_bar_gives_every_item_and_counts_them():
    seen = []
    last = shown_by(lambda: seen.extend(progress(iter("abc"), 3, "Fitting")))[-1]
    assert seen == ["a", "b", "c"]
    assert last.startswith("Fitting") and "3/3" in last


def test_an_error_gets_a_line_of_its_own():
    def fail():
        items = progress(range(3), 3, "Fitting")
        next(items)
        raise ValueError("a.npy cannot be read")

    assert shown_by(fail)[-1] == "Error: a.npy cannot be read"
