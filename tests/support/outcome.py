"""What one run did, in a server or in this process."""

from dataclasses import dataclass

from .versions import UNBACKED


@dataclass
class Outcome:
    runs: list  # from Shape Cache's report
    builds: int  # these three are counted at Inductor, Dynamo and the compiler
    traces: int
    compiler_runs: int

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
        return " ".join(text for text in self.run["reasons"] if UNBACKED or "cannot share and bound" not in text)
