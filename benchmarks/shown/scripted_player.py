"""A stand-in for a person who plays Dodge on an X display: it looks, and taps 200 ms later."""

import time
from collections import deque
from contextlib import closing

import numpy as np

from qtool.plugin import Array
from qtool_plugins.screen.controls import InputDevice
from qtool_plugins.screen.desktop import ScreenCapture, focus_the_window
from qtool_plugins.screen.moves import Press

DELAY_SECONDS, TAP_SECONDS, FRAME_SECONDS = 0.2, 0.03, 1 / 60
_LANE_CENTRES, _PLAYER_Y = [30, 90, 150], 215
_BLOCK, _BANNER, _PLAYER = (240, 160, 48), (160, 16, 48), (128, 240, 240)


def free_lane(frame: Array) -> int | None:
    """Return the gap in the lowest row of blocks that has not reached the player."""
    is_block = (frame[:_PLAYER_Y, _LANE_CENTRES] == _BLOCK).all(axis=2)
    rows = np.flatnonzero(is_block[:-9].any(axis=1) & (is_block[:-9].sum(axis=1) == 2))
    return int(is_block[rows[-1]].argmin()) if len(rows) else None


def main() -> None:
    while not (box := focus_the_window()):
        time.sleep(0.1)
    device, lane = InputDevice(has_fail_safe=False), 1
    taps: deque[tuple[float, str]] = deque()
    with closing(ScreenCapture()) as capture:
        while True:
            frame, now = np.asarray(capture.grab(box)), time.monotonic()
            is_player = (frame[_PLAYER_Y, _LANE_CENTRES] == _PLAYER).all(axis=1)
            if (frame[102, 22] == _BANNER).all() or not is_player.any():
                box, lane = focus_the_window() or box, 1
                taps.clear()
            elif (wanted := free_lane(frame)) is not None and wanted != lane:
                key = "left" if wanted < lane else "right"
                taps += [(now + DELAY_SECONDS, key)] * abs(wanted - lane)
                lane = wanted
            if taps and taps[0][0] <= now:
                device.press([Press((taps.popleft()[1],), is_held=True)], box, box)
                time.sleep(TAP_SECONDS)
                device.release()
                time.sleep(TAP_SECONDS)
            time.sleep(FRAME_SECONDS)


if __name__ == "__main__":
    main()
