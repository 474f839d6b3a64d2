"""The environments that have no registered id.

The classes are of kinds that people write themselves, each with a simple good `rule`. The
functions make environments that others wrote.
"""

from collections import deque
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

Reset = tuple[Any, dict[str, Any]]
Step = tuple[Any, float, bool, bool, dict[str, Any]]
Cell = tuple[int, int]
MOVES = ((-1, 0), (0, 1), (1, 0), (0, -1))


def moved(cell: Cell, action: int) -> Cell:
    return cell[0] + MOVES[action][0], cell[1] + MOVES[action][1]


class Snake(gymnasium.Env[Any, Any]):
    """A board of codes: 0 empty, 1 body, 2 head, 3 food. Food gives 1, and a collision −1."""

    def __init__(self, size: int = 6) -> None:
        self.size = size
        self.observation_space = spaces.Box(0, 3, (size, size), np.int64)
        self.action_space = spaces.Discrete(4)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Reset:
        super().reset(seed=seed)
        middle = self.size // 2
        self.body, self.time = deque([(middle, middle), (middle, middle - 1)]), 0
        self._place_food()
        return self._board(), {}

    def step(self, action: Any) -> Step:
        head, self.time = moved(self.body[0], action), self.time + 1
        if not self._is_free(head):
            return self._board(), -1.0, True, False, {}
        self.body.appendleft(head)
        is_full = len(self.body) == self.size**2
        if not (has_eaten := head == self.food):
            self.body.pop()
        elif not is_full:
            self._place_food()
        return self._board(), float(has_eaten), is_full, self.time >= 200, {}

    def rule(self) -> int:
        """Go towards the food, unless that is a collision."""

        def cost(action: int) -> tuple[bool, int]:
            row, column = cell = moved(self.body[0], action)
            return not self._is_free(cell), abs(row - self.food[0]) + abs(column - self.food[1])

        return min(range(4), key=cost)

    def _is_free(self, cell: Cell) -> bool:
        return 0 <= min(cell) <= max(cell) < self.size and cell not in self.body

    def _place_food(self) -> None:
        self.food = self.body[0]
        while self.food in self.body:
            self.food = divmod(int(self.np_random.integers(self.size**2)), self.size)

    def _board(self) -> Any:
        board = np.zeros((self.size, self.size), np.int64)
        board[self.food] = 3
        for cell in self.body:
            board[cell] = 1
        board[self.body[0]] = 2
        return board


class Shop(gymnasium.Env[Any, Any]):
    """Order 0 to 100 items a day for ten weeks. They come after two days, and money is in cents."""

    DEMAND = (20, 20, 25, 30, 45, 70, 10)

    def __init__(self) -> None:
        self.observation_space = spaces.Box(0, np.inf, (4,))
        self.action_space = spaces.Discrete(11)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Reset:
        super().reset(seed=seed)
        self.stock, self.coming, self.day = 50, [0, 0], 0
        return self._observation(), {}

    def step(self, action: Any) -> Step:
        order = 10 * int(action)
        self.stock += self.coming.pop(0)
        self.coming.append(order)
        sold = min(self.stock, int(self.np_random.poisson(self.DEMAND[self.day % 7])))
        self.stock, self.day = self.stock - sold, self.day + 1
        profit = 500 * sold - 300 * order - 1500 * (order > 0) - 20 * self.stock
        return self._observation(), float(profit), False, self.day >= 70, {}

    def rule(self) -> int:
        """Order up to the demand of four days, if that is 40 items or more."""
        wanted = sum(self.DEMAND[(self.day + ahead) % 7] for ahead in range(4))
        tens = round((wanted - self.stock - sum(self.coming)) / 10)
        return min(tens, 10) if tens >= 4 else 0

    def _observation(self) -> Any:
        return np.array([self.stock, *self.coming, self.day % 7], np.float32)


class Maze(gymnasium.Env[Any, Any]):
    """The observation is a row and a column. The only reward is 1, at the exit."""

    ROWS = (
        "###############",
        "#S..#.....#...#",
        "###.#.###.#.#.#",
        "#...#...#...#.#",
        "#.#####.#####.#",
        "#.......#.....#",
        "#########.#####",
        "#...#.....#...#",
        "#.#.#.#####.#.#",
        "#.#...#.....#.#",
        "#.#####.#####.#",
        "#.......#....E#",
        "###############",
    )

    def __init__(self) -> None:
        self.observation_space = spaces.Box(0, 14, (2,))
        self.action_space = spaces.Discrete(4)
        self.distances, queue = {(11, 13): 0}, deque([(11, 13)])
        while queue:
            cell = queue.popleft()
            for row, column in (moved(cell, action) for action in range(4)):
                if self.ROWS[row][column] != "#" and (row, column) not in self.distances:
                    self.distances[row, column] = self.distances[cell] + 1
                    queue.append((row, column))

    def reset(self, *, seed: int | None = None, options: Any = None) -> Reset:
        super().reset(seed=seed)
        self.cell, self.time = (1, 1), 0
        return np.array(self.cell, np.float32), {}

    def step(self, action: Any) -> Step:
        self.time += 1
        if (cell := moved(self.cell, action)) in self.distances:
            self.cell = cell
        is_out = not self.distances[self.cell]
        return np.array(self.cell, np.float32), float(is_out), is_out, self.time >= 300, {}

    def rule(self) -> int:
        """Take the shortest path."""
        return min(range(4), key=lambda a: self.distances.get(moved(self.cell, a), 1000))


class Catch(gymnasium.Env[Any, Any]):
    """A colour image of 48 × 48 pixels, in which a ball falls to a paddle, for 1 or −1."""

    SIDE, PIXELS = 12, 4

    def __init__(self) -> None:
        self.observation_space = spaces.Box(0, 255, (48, 48, 3), np.uint8)
        self.action_space = spaces.Discrete(3)
        sky = np.linspace((40, 90, 160), (150, 200, 240), 48).astype(np.uint8)
        self.background = sky[:, None].repeat(48, axis=1)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Reset:
        super().reset(seed=seed)
        self.row, (self.ball, self.paddle) = 0, self.np_random.integers(self.SIDE, size=2).tolist()
        return self._image(), {}

    def step(self, action: Any) -> Step:
        self.paddle = min(max(self.paddle + int(action) - 1, 0), self.SIDE - 1)
        self.row += 1
        has_landed = self.row == self.SIDE - 1
        reward = (1.0 if self.paddle == self.ball else -1.0) if has_landed else 0.0
        return self._image(), reward, has_landed, False, {}

    def rule(self) -> int:
        """Move under the ball."""
        return 1 + int(np.sign(self.ball - self.paddle))

    def _image(self) -> Any:
        image, size = self.background.copy(), self.PIXELS
        image[-size:, self.paddle * size : (self.paddle + 1) * size] = 30, 30, 30
        image[self.row * size :, self.ball * size :][:size, :size] = 230, 60, 40
        return image


def _from_gym_classics(name: str, limit: int) -> Any:
    import gym_classics

    if name not in gymnasium.registry:
        gym_classics.register("gymnasium")
    return gymnasium.make(name, max_episode_steps=limit)


def jacks_car_rental() -> Any:
    return _from_gym_classics("JacksCarRental-v0", 100)


def windy_gridworld() -> Any:
    return _from_gym_classics("WindyGridworldKingsStochastic-v0", 200)


def pendulum() -> Any:
    """Return Gymnasium's Pendulum with five torques."""
    return gymnasium.wrappers.DiscretizeAction(gymnasium.make("Pendulum-v1"), 5)
