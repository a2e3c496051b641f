import pytest

from megaflow.cli import main


@pytest.fixture
def convert(capsys):
    """Runs the command, which has to succeed. Returns what it printed."""

    def run(*words):
        status = main(["convert", *map(str, words)])
        printed = capsys.readouterr()
        assert status == 0, printed.err
        return printed.out

    return run


@pytest.fixture
def refused(capsys, tmp_path):
    """Runs the command, which has to exit with 2 and change no file. Returns its message."""

    def contents():
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}

    def run(*words):
        before = contents()
        capsys.readouterr()
        assert main(["convert", *map(str, words)]) == 2
        assert contents() == before
        return capsys.readouterr().err

    return run
