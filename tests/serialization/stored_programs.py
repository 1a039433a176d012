"""The programs in saved_programs/0.2.0/methods/, which that release wrote by running this file.

python -m tests.serialization.stored_programs DIRECTORY
"""

import sys
from contextlib import closing
from pathlib import Path

import dspy

import thinktwice as tt
from tests.helpers import reply_with_correct_answer
from tests.scripted_server import ScriptedServer

SIGNATURE = "question -> answer: bool"
REPLY = " It is wet.\nThe answer is Yes."


def reply_yes(request):
    return reply_with_correct_answer(request) if request.body.get("max_tokens") == 1 else REPLY


def make_programs():
    demo = dspy.Example(question="Is ice cold?", reasoning="It is frozen.", answer=True)
    chain = tt.ZeroShotCoT(SIGNATURE, trigger="Think.", demos=[demo], max_tokens=99)
    return {
        "direct": tt.Direct(SIGNATURE, temperature=0),
        "zero_shot_cot": chain,
        "self_consistency": tt.SelfConsistency(SIGNATURE, 5, stop=2, budget=tt.Budget(tokens=9000)),
        "weighted_vote": tt.SelfConsistency(SIGNATURE, 3, stop="beta", weight="normalized-sum"),
        "multi_chain_vote": tt.MultiChainVote(chain, tt.Direct(SIGNATURE), same=tt.Judge()),
        "cot_decoding": tt.CoTDecoding(SIGNATURE, k=2),
        "rstar": tt.RStar(SIGNATURE, rollouts=2, depth=2),
        "auto": tt.programs.Auto(SIGNATURE),
        "cascade": tt.programs.Cascade(tt.Direct(SIGNATURE), tt.SelfConsistency(SIGNATURE)),
        "mathprompter": tt.MathPrompter("question -> answer: float"),
        "program_of_thought": tt.ProgramOfThought("question -> answer: float"),
        "discriminator": tt.Discriminator(SIGNATURE),
    }


UNCALIBRATED = (
    "zero_shot_cot",
    "weighted_vote",
    "mathprompter",
    "program_of_thought",
    "discriminator",
)


def save_programs(directory):
    trainset = [dspy.Example(question=f"{n}?", answer=True) for n in range(14)]
    trainset = [example.with_inputs("question") for example in trainset]
    with closing(ScriptedServer(reply_yes)) as server, dspy.context(lm=server.lm(cache=False)):
        for name, program in make_programs().items():
            if name not in UNCALIBRATED:
                program = tt.Calibrate(max_error=0.5).compile(program, trainset=trainset)
            program.save(directory / f"{name}.json")
            program.save(directory / name, save_program=True)


if __name__ == "__main__":
    save_programs(Path(sys.argv[1]))
