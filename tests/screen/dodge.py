"""Dodge: steer past falling blocks with the arrow keys. Enter begins a game. It needs pygame-ce."""

import argparse
import random

import pygame

LANES, LANE, HEIGHT = 3, 60, 240
TOP, PLAYER_Y, BLOCK, SPEED = 30, 210, 20, 240
SECONDS_BETWEEN_ROWS, POINTS_PER_SECOND = 0.6, 10
SPEED_GAINED_PER_SECOND = 12  # so that every game ends


class Dodge:
    def __init__(self):
        self.lane, self.seconds, self.rows, self.blocks = 1, 0.0, 0, []

    @property
    def score(self):
        return int(self.seconds * POINTS_PER_SECOND)

    @property
    def has_crashed(self):
        return any(lane == self.lane and abs(y - PLAYER_Y) < BLOCK for lane, y in self.blocks)

    def steer(self, lanes):
        self.lane = min(max(self.lane + lanes, 0), LANES - 1)

    def advance(self, seconds):
        self.seconds += seconds
        fall = (SPEED + SPEED_GAINED_PER_SECOND * self.seconds) * seconds
        self.blocks = [(lane, y + fall) for lane, y in self.blocks if y < HEIGHT]
        if self.seconds >= self.rows * SECONDS_BETWEEN_ROWS:
            self.rows += 1
            self.blocks += [(lane, TOP) for lane in random.sample(range(LANES), 2)]


def draw(window, font, game, words):
    window.fill("#101828")
    for lane, y in game.blocks:
        window.fill("#f0a030", (lane * LANE + 4, y, LANE - 8, BLOCK))
    window.fill("#80f0f0", (game.lane * LANE + 15, PLAYER_Y, LANE - 30, BLOCK))
    window.blit(font.render(str(game.score), True, "white"), (8, 6))
    if words:
        window.fill("#a01030", (20, 100, 140, 30))
        window.blit(text := font.render(words, True, "white"), text.get_rect(center=(90, 115)))
    pygame.display.flip()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--log", type=argparse.FileType("a", 1), help="keys, clicks and scores")
    parser.add_argument("--endless", action="store_true", help="blocks do no harm")
    parser.add_argument(
        "--lasts", type=float, help="a game ends after these seconds, not by blocks"
    )
    parser.add_argument("--then", choices=["exit", "freeze", "blink"], help="it has no Enter key")
    parser.add_argument("--delay", type=float, default=0, help="the seconds that Enter takes")
    parser.add_argument("--title", default="Dodge")
    settings = parser.parse_args()

    def log(*words):
        if settings.log:
            print(*words, file=settings.log)

    pygame.display.init()
    pygame.font.init()
    window, font = pygame.display.set_mode((LANES * LANE, HEIGHT)), pygame.font.Font(size=26)
    pygame.display.set_caption(settings.title)
    game, words, clock = Dodge(), "" if settings.then else "ENTER", pygame.time.Clock()
    while True:
        for event in pygame.event.get():
            if event.type == pygame.QUIT:
                return
            if event.type == pygame.MOUSEBUTTONDOWN:
                log("click", event.button, *event.pos)
            if event.type == pygame.KEYUP:
                log("up", pygame.key.name(event.key))
            if event.type == pygame.KEYDOWN:
                log("down", pygame.key.name(event.key))
                if not words:
                    game.steer((event.key == pygame.K_RIGHT) - (event.key == pygame.K_LEFT))
                elif event.key == pygame.K_RETURN and not settings.then:
                    pygame.time.wait(round(1000 * settings.delay))
                    game, words = Dodge(), ""
        seconds = min(clock.tick(60) / 1000, 0.05)
        if not words:
            game.advance(seconds)
            is_over = game.seconds > settings.lasts if settings.lasts else game.has_crashed
            if is_over and not settings.endless:
                words = "GAME OVER"
                log("over", game.score)
        is_lit = settings.then == "blink" and pygame.time.get_ticks() % 400 < 200
        draw(window, font, game, words if is_lit or not settings.then else "")
        if words and settings.then == "exit":
            pygame.time.wait(700)  # as games do, to show what happened
            return


if __name__ == "__main__":
    main()
