"""`thinktwice doctor`: probe a model."""

from thinktwice.cli import display, options


def check_model(
    model: options.Model = None, api_base: options.ApiBase = None, as_json: options.Json = False
) -> None:
    """Probe the model, and list its capabilities and the methods that it supports."""
    from thinktwice.backends import load_lm
    from thinktwice.cli.diagnosis import diagnose_model

    display.configure_logging()
    diagnosis = diagnose_model(load_lm(model, api_base=api_base))
    display.print_diagnosis(diagnosis, as_json)
