import pytest

from treadle.cli import main


@pytest.fixture
def command(capsys):
    """Run the command line, and return its status, output and errors."""

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as end:
            main(list(map(str, arguments)))
        return end.value.code, *capsys.readouterr()

    return run
