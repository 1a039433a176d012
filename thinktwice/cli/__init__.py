"""The command line: argument parsing and output.

Each command imports the library inside its function, so that `--help` does not load DSPy.
"""

import io
import sys

import typer

from thinktwice.cli.commands import doctor, evaluate, report, run, serve, solve
from thinktwice.core.errors import ThinkTwiceError
from thinktwice.core.terminal_text import sanitize_terminal_text

app = typer.Typer(
    help="Make any language model reason better.\n\n"
    'Start with: thinktwice solve "Ann has 3 bags of 4 pears. How many pears?"',
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
app.command("solve")(solve.solve_question)
app.command("run")(run.run_job)
app.command("eval")(evaluate.evaluate_methods)
app.command("report")(report.write_report)
app.command("serve")(serve.serve_methods)
app.command("doctor")(doctor.check_model)


def main() -> None:
    """Run the command line. An expected error exits with one line instead of a traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # The locale may be unable to encode an answer.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="thinktwice")
    except Exception as error:
        import dspy

        from thinktwice.backends import format_error

        if not isinstance(error, ThinkTwiceError | dspy.LMError | OSError):
            raise
        sys.exit(f"Error: {sanitize_terminal_text(format_error(error))}")
