"""The reasoning methods. Each file has a method's steps, prompts and differences from its paper."""

from thinktwice.core.chain import Chain
from thinktwice.core.result import MethodResult, get_result
from thinktwice.modules.cot_decoding import CoTDecoding
from thinktwice.modules.discriminator import Discriminator
from thinktwice.modules.execution_vote import ExecutionVote
from thinktwice.modules.mathprompter import MathPrompter
from thinktwice.modules.program_of_thought import ProgramOfThought
from thinktwice.modules.rstar import RStar
from thinktwice.modules.self_consistency import MultiChainVote, SelfConsistency
from thinktwice.modules.zero_shot_cot import Direct, ZeroShotCoT
from thinktwice.voting import Judge

__all__ = [
    "Chain",
    "CoTDecoding",
    "Direct",
    "Discriminator",
    "ExecutionVote",
    "Judge",
    "MathPrompter",
    "MethodResult",
    "MultiChainVote",
    "ProgramOfThought",
    "RStar",
    "SelfConsistency",
    "ZeroShotCoT",
    "get_result",
]
