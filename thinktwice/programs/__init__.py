"""Compositions of the modules, their calibration, and building a program by name."""

from thinktwice.programs.auto import Auto
from thinktwice.programs.calibrate import (
    INTERRUPTED,
    Calibrate,
    fit_program,
    select_examples,
    validate_max_error,
    validate_output_names,
)
from thinktwice.programs.calibrate_fields import observe_prediction_fields, parse_confidence
from thinktwice.programs.calibrated import (
    Calibrated,
    CalibrationDetails,
    ProgramFingerprint,
    compute_confidence_features,
    track_call,
)
from thinktwice.programs.cascade import Cascade
from thinktwice.programs.methods import (
    DEFAULT_METHOD,
    build_method,
    infer_answer_type,
    load,
    parse_setting_list,
    parse_settings,
)
from thinktwice.programs.program_fields import get_signature, infer_signature, map_input_names
from thinktwice.programs.revisions import get_revisions
from thinktwice.programs.user_files import (
    hash_imported_files,
    hash_method_source,
    import_file,
    load_from_file,
)
from thinktwice.serialization.registry import BASELINES, METHODS
from thinktwice.serialization.types import NeedsCodeError

__all__ = [
    "BASELINES",
    "DEFAULT_METHOD",
    "INTERRUPTED",
    "METHODS",
    "Auto",
    "Calibrate",
    "Calibrated",
    "CalibrationDetails",
    "Cascade",
    "NeedsCodeError",
    "ProgramFingerprint",
    "build_method",
    "compute_confidence_features",
    "fit_program",
    "get_revisions",
    "get_signature",
    "hash_imported_files",
    "hash_method_source",
    "import_file",
    "infer_answer_type",
    "infer_signature",
    "load",
    "load_from_file",
    "map_input_names",
    "observe_prediction_fields",
    "parse_confidence",
    "parse_setting_list",
    "parse_settings",
    "select_examples",
    "track_call",
    "validate_max_error",
    "validate_output_names",
]
