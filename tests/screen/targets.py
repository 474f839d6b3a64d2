"""Targets: click the disc before it moves on. A game has a fixed length. It needs pygame-ce."""

import random
import sys

import pygame

SIZE, RADIUS, SECONDS_PER_DISC = (400, 300), 28, 2.5
BUTTON = pygame.Rect(140, 170, 120, 50)


def main(length):
    pygame.display.init()
    pygame.font.init()
    window, font = pygame.display.set_mode(SIZE), pygame.font.Font(size=30)
    pygame.display.set_caption("Targets")
    clock, score, left, disc, disc_left = pygame.time.Clock(), 0, 0.0, (0, 0), 0.0

    def write(text, **where):
        window.blit(image := font.render(text, True, "white"), image.get_rect(**where))

    while True:
        for event in pygame.event.get():
            if event.type == pygame.QUIT:
                return
            if event.type != pygame.MOUSEBUTTONDOWN:
                continue
            if left <= 0 and BUTTON.collidepoint(event.pos):
                score, left, disc_left = 0, length, 0
            elif left > 0 and pygame.Vector2(event.pos).distance_to(disc) < RADIUS:
                score, disc_left = score + 1, 0
        seconds = clock.tick(60) / 1000
        left, disc_left = left - seconds, disc_left - seconds
        if disc_left <= 0:
            disc, disc_left = (random.randint(30, 370), random.randint(70, 270)), SECONDS_PER_DISC
        window.fill("#203040")
        write(str(score), topleft=(10, 10))
        if left > 0:
            write(f"Time {left:.0f}", topright=(390, 10))
            pygame.draw.circle(window, "#f05030", disc, RADIUS)
        else:
            window.fill("#308050", BUTTON)
            write("Play", center=BUTTON.center)
        pygame.display.flip()


if __name__ == "__main__":
    main(float(sys.argv[1]))
