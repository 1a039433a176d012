"""The datasets that `load_data` accepts by name: hub benchmarks, and seeded offline generators."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from random import Random
from typing import Any, Literal

from thinktwice.core.errors import ConfigError
from thinktwice.evaluation.datasets.cells import Cells, LocatedRecord, enumerate_records
from thinktwice.evaluation.datasets.options import make_letter_type
from thinktwice.parsing import UNGROUPED
from thinktwice.signatures import Math


@dataclass(frozen=True)
class Benchmark:
    """A dataset on the Hugging Face hub.

    Args:
        repository: The hub repository.
        config: The name of the dataset configuration.
        split: The default split.
        answer_type: The default type of the output.
        transform_row: Maps a row to the default column names, or to None to skip it.
    """

    repository: str
    config: str
    split: str
    answer_type: Any
    transform_row: Callable[[Cells], Cells | None] = dict

    def load_records(self, split: str | None, notes: list[str]) -> Iterator[LocatedRecord]:
        """Yield the records of `split` or the default split, and describe them in `notes`."""
        from datasets import load_dataset

        split = split or self.split
        try:
            rows = load_dataset(self.repository, self.config, split=split)
        except Exception as error:  # The hub's client raises many unrelated classes.
            raise ConfigError(
                f"the split {split!r} of {self.repository} could not be loaded from the Hugging "
                f"Face hub ({error}). Check the connection, or pass a file instead."
            ) from error
        notes.append(f"Read the split {split!r} of {self.repository}.")
        skipped_count = 0
        for location, row in enumerate_records(map(self.transform_row, rows)):
            if row is None:
                skipped_count += 1
            else:
                yield location, row
        if skipped_count:
            notes.append(f"Skipped {skipped_count} rows whose answer is not a single number.")


def _extract_single_number(row: Cells) -> Cells | None:
    match = re.fullmatch(rf"({UNGROUPED})(?: \([^;]*\))?", row["answer"].strip())
    return {**row, "answer": match[1]} if match else None


def _split_options(row: Cells) -> Cells:
    question, _, options = row["input"].partition("\nOptions:\n")
    return {**row, "input": question, "options": options.splitlines()}


BENCHMARKS = {
    "gsm8k": Benchmark("openai/gsm8k", "main", "test", float),
    "svamp": Benchmark("ChilleD/SVAMP", "default", "test", float),
    "multiarith": Benchmark("ChilleD/MultiArith", "default", "test", float),
    "asdiv": Benchmark("EleutherAI/asdiv", "asdiv", "validation", float, _extract_single_number),
    "gsm-hard": Benchmark("reasoning-machines/gsm-hard", "default", "train", float),
    "math-500": Benchmark("HuggingFaceH4/MATH-500", "default", "test", Math),
    "aqua": Benchmark("deepmind/aqua_rat", "raw", "test", make_letter_type(5)),
    "commonsenseqa": Benchmark("tau/commonsense_qa", "default", "validation", make_letter_type(5)),
    "strategyqa": Benchmark("ChilleD/StrategyQA", "default", "test", bool),
    "arc-challenge": Benchmark("allenai/ai2_arc", "ARC-Challenge", "test", make_letter_type(5)),
    "arc-easy": Benchmark("allenai/ai2_arc", "ARC-Easy", "test", make_letter_type(5)),
    "bbh-web-of-lies": Benchmark("lukaemon/bbh", "web_of_lies", "test", bool),
    "bbh-arithmetic": Benchmark("lukaemon/bbh", "multistep_arithmetic_two", "test", float),
    "bbh-sports": Benchmark("lukaemon/bbh", "sports_understanding", "test", bool),
    "bbh-counting": Benchmark("lukaemon/bbh", "object_counting", "test", float),
    "bbh-dates": Benchmark(
        "lukaemon/bbh", "date_understanding", "test", make_letter_type(6), _split_options
    ),
}
"""The public datasets that `load_data` downloads, by name."""

_GENERATED_QUESTION_COUNT = 1000

_NAMES = """Ada Ahmed Alice Boris Carmen Chen Daniel Deepak Elif Emma Farah Felix Grace Gustav Hana
Hugo Ingrid Isaac Jamal Julia Kenji Kim Leo Lucy Marek Maria Naomi Noah Olga Omar Pedro Philip
Quinn Robert Rosa Simon Sofia Thomas Victor Wendy Yusuf Zoe""".split()  # noqa: SIM905

_BIRTH_YEARS = """Leonardo da Vinci 1452, Nicolaus Copernicus 1473, Michelangelo 1475,
Martin Luther 1483, William Shakespeare 1564, Johannes Kepler 1571, René Descartes 1596,
Rembrandt 1606, Blaise Pascal 1623, Johann Sebastian Bach 1685, Voltaire 1694, Leonhard Euler 1707,
Immanuel Kant 1724, Thomas Jefferson 1743, Wolfgang Amadeus Mozart 1756, Napoleon Bonaparte 1769,
Ludwig van Beethoven 1770, Jane Austen 1775, Carl Friedrich Gauss 1777, Michael Faraday 1791,
Victor Hugo 1802, Charles Darwin 1809, Abraham Lincoln 1809, Charles Dickens 1812,
Ada Lovelace 1815, Karl Marx 1818, Florence Nightingale 1820, Louis Pasteur 1822, Leo Tolstoy 1828,
Mark Twain 1835, Claude Monet 1840, Thomas Edison 1847, Vincent van Gogh 1853, Oscar Wilde 1854,
Nikola Tesla 1856, Sigmund Freud 1856, Rabindranath Tagore 1861, Marie Curie 1867,
Mahatma Gandhi 1869, Winston Churchill 1874, Albert Einstein 1879, Pablo Picasso 1881,
Virginia Woolf 1882, Franz Kafka 1883, Niels Bohr 1885, Charlie Chaplin 1889, Agatha Christie 1890,
Amelia Earhart 1897, Ernest Hemingway 1899, Walt Disney 1901, George Orwell 1903,
Salvador Dalí 1904, Frida Kahlo 1907, Akira Kurosawa 1910, Alan Turing 1912, Rosa Parks 1913,
John F. Kennedy 1917, Nelson Mandela 1918, Marilyn Monroe 1926, Gabriel García Márquez 1927,
Audrey Hepburn 1929, Neil Armstrong 1930, Yuri Gagarin 1934, Elvis Presley 1935, John Lennon 1940,
Pelé 1940, Bob Dylan 1941, Muhammad Ali 1942, Stephen Hawking 1942, Bob Marley 1945,
Freddie Mercury 1946, David Bowie 1947, Meryl Streep 1949, Steve Jobs 1955, Michael Jackson 1958,
Barack Obama 1961, Serena Williams 1981, Usain Bolt 1986, Lionel Messi 1987, Taylor Swift 1989"""


def _generate_last_letters(random: Random) -> Iterator[Cells]:
    """Generate last-letter concatenation with four words (Wei et al. 2022, arXiv 2201.11903)."""
    for _ in range(_GENERATED_QUESTION_COUNT):
        names = random.sample(_NAMES, 4)
        yield {
            "question": f'Take the last letter of each word in "{" ".join(names)}" and join them.',
            "answer": "".join(name[-1] for name in names),
        }


def _generate_coin_flip(random: Random) -> Iterator[Cells]:
    """Generate the coin-flip task with four people (Wei et al. 2022)."""
    for _ in range(_GENERATED_QUESTION_COUNT):
        flips = {name: random.random() < 0.5 for name in random.sample(_NAMES, 4)}
        story = " ".join(
            f"{name} {'flips' if flipped else 'does not flip'} the coin."
            for name, flipped in flips.items()
        )
        yield {
            "question": f"A coin is heads up. {story} A flip turns it over. Is it still heads up?",
            "answer": sum(flips.values()) % 2 == 0,
        }


def _generate_year_parity(random: Random) -> Iterator[Cells]:
    """Generate one year-parity question per person (Wang and Zhou 2024, arXiv 2402.10200)."""
    people = _BIRTH_YEARS.split(",")
    for person in random.sample(people, len(people)):
        name, year = person.strip().rsplit(" ", 1)
        yield {
            "question": f"Was {name} born in an even or odd year?",
            "answer": "odd" if int(year) % 2 else "even",
        }


GENERATORS: dict[str, tuple[Callable[[Random], Iterator[Cells]], Any]] = {
    "last-letters": (_generate_last_letters, str),
    "coin-flip": (_generate_coin_flip, bool),
    "year-parity": (_generate_year_parity, Literal["even", "odd"]),
}
"""The generated datasets, by name: the generator function and the default answer type."""
