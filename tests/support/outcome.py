"""What one run did, in a server or in this process."""

from dataclasses import dataclass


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
        return " ".join(self.run["reasons"])
