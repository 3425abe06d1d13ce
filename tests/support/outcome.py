"""What one run did, in a server or in this process."""

import re
from dataclasses import dataclass

from .versions import UNBACKED

_JARGON = re.compile(r"(?<![-/])\bbuckets?\b|\beagerly\b|\beager's|\bbacked\b|\bunbacked (?!changed)")


@dataclass
class Outcome:
    runs: list  # from Shape Cache's report
    builds: int  # these three are counted at Inductor, Dynamo and the compiler
    traces: int
    compiler_runs: int

    def __post_init__(self):
        for run in self.runs:  # what users read, in whichever test it comes up
            texts = [run["summary"], *run["reasons"], *(str(miss["advice"]) for miss in run["misses"])]
            assert not [text for text in texts if _JARGON.search(text)]
            assert not [text for text in texts if "\n" in text]  # as torch's stacks have

    @property
    def run(self):
        (run,) = self.runs
        return run

    @property
    def compiled(self):
        return self.run["compiled_calls"] > 0 and self.run["eager_calls"] == 0

    @property
    def eager(self):
        return self.run["eager_calls"] > 0 and self.run["compiled_calls"] == 0

    @property
    def reasons(self):
        """Without the one that an older torch adds to every build and restore."""
        return " ".join(
            text for text in self.run["reasons"] if UNBACKED or "cannot make one build for every" not in text
        )
