"""The dinosaur's pixels against the page's own state: python -m tests.screen.page_state GAMES

It plays in this process, as PyAutoGUI keeps to one display, and prints a line of JSON per game.
Most games are put forward, so that they come to long scores, blinking digits and the night.
"""

import json
import random
import sys
import time

import numpy as np

from qtool_plugins.screen.dino import Dino, DinoOptions
from qtool_plugins.screen.player import Job, Player, Snapshot
from qtool_plugins.screen.session import open_session

RUNNER = "Runner.getInstance()"
SCORES_TO_BEGIN_AT = (698, 85, 0, 683, 1385, 9985, 23456)


class FakeRun:
    """Stands in for the run."""

    sleep = staticmethod(lambda seconds: time.sleep(max(seconds, 0)))

    def __init__(self, session, games):
        self.session, self.ask, self.games = session, session.game.browser.evaluate, games
        self.played = self.steps_after_the_crash = 0

    def receive(self, *_):
        return [random.choice([0, 0, 0, 0, 1, 2])]

    def send(self, snapshot: Snapshot):
        if snapshot.is_first:
            self.steps_after_the_crash = 0
            if score := SCORES_TO_BEGIN_AT[self.played % len(SCORES_TO_BEGIN_AT)]:
                self.ask(f"{RUNNER}.distanceRan = {score / 0.025}")
        crashed = self.ask(f"{RUNNER}.crashed")
        self.steps_after_the_crash += crashed
        if snapshot.is_over or self.steps_after_the_crash > 2:
            page = self.ask(f"Math.round(Math.ceil({RUNNER}.distanceRan) * 0.025)")
            is_night = np.median(self.session.grab()) < 128
            seen = {"seen": [snapshot.is_over, snapshot.score], "page": [crashed, page]}
            print(json.dumps(seen | {"night": bool(is_night)}), flush=True)
            self.played += 1
        if self.played == self.games:
            sys.exit()


if __name__ == "__main__":
    random.seed(0)
    game = Dino.game(DinoOptions())
    with open_session(game, time.sleep, print) as session:
        job = Job(game=game, sends_images=False, follows_a_crash=False, has_restarted=False)
        Player(job, session, FakeRun(session, int(sys.argv[1]))).play()
