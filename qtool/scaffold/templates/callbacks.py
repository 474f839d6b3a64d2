"""A callback receives the events of a run, and can add metrics or stop it."""

from qtool.plugin import Callback, Count, Evaluation, Metric, Options, Progress, State


class MyCallbackOptions(Options):
    patience: Count = 10
    """Stop after this many evaluations in a row without a higher mean return."""


class MyCallback(Callback):
    """Stops the run when the evaluations no longer improve."""

    Options = MyCallbackOptions
    glossary = {"stale_evaluations": Metric(help="Evaluations since the highest mean return.")}
    highest: float | None = None
    stale = 0

    def on_evaluation(self, evaluation: Evaluation) -> None:
        self.stale += 1
        if self.highest is None or evaluation.mean > self.highest:
            self.highest, self.stale = evaluation.mean, 0
        if self.stale >= self.options.patience:
            self.run.stop()

    def metrics(self, progress: Progress) -> dict[str, float]:
        return {"stale_evaluations": self.stale}

    def get_state(self) -> State:
        return {"highest": self.highest, "stale": self.stale}

    def set_state(self, state: State) -> None:
        self.highest, self.stale = state["highest"], state["stale"]
