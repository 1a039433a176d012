"""`thinktwice solve`: answer one question."""

import json
from typing import Annotated

import typer
from typer import Option

from thinktwice.cli import display, options


def solve_question(
    question: Annotated[str | None, typer.Argument(help="Default: standard input.")] = None,
    method: Annotated[
        str, Option(help=f"{options.METHOD_NAMES_HELP} {options.METHOD_SETTINGS_HELP}")
    ] = "auto",
    imports: options.Imports = None,
    type_name: options.AnswerType = None,
    choices: options.Choices = None,
    model: options.Model = None,
    api_base: options.ApiBase = None,
    model_setting: options.ModelSettings = None,
    discriminator: Annotated[
        str | None, Option(help="The model that checks rstar's solutions.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Answer one question. By default the answer is a number for arithmetic, and otherwise text."""
    explicit_type = options.parse_answer_type(type_name, choices)
    text = options.read_question(question)
    name, _, setting_list = method.partition(":")

    import dspy

    from thinktwice.backends import get_model_identity, load_lm, track_usage
    from thinktwice.core.values import convert_to_json
    from thinktwice.programs import build_method, infer_answer_type, parse_setting_list

    display.configure_logging()
    options.import_files(imports)
    answer_type = explicit_type or infer_answer_type(name, text)
    settings = parse_setting_list(setting_list)
    if discriminator:
        shared_api_base = options.get_shared_api_base(discriminator, model, api_base)
        settings["discriminator"] = load_lm(discriminator, api_base=shared_api_base)
    signature = dspy.Signature("question -> answer").with_updated_fields("answer", answer_type)
    program = build_method(name, signature, **settings)
    lm = load_lm(model, **options.parse_model_settings(model_setting, api_base))
    get_model_identity(lm)  # downloads the embedded model first, under its own progress bar
    with dspy.context(lm=lm), track_usage() as tracker, display.show_usage_progress(tracker):
        prediction = program(question=text)
    if as_json:
        answer = convert_to_json(prediction.answer)
        print(json.dumps({"answer": answer, **prediction.evidence.to_json()}))
    else:
        display.print_result(prediction.evidence, prediction.answer)
