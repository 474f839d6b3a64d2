name: Tests

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 4 * * 1" # new releases of the dependencies arrive without a commit

permissions:
  contents: read

jobs:
  linux:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: .ci/run

  versions:
    if: github.event_name == 'schedule'
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        versions: [oldest, newest]
    steps:
      - uses: actions/checkout@v4
      - uses: astral-sh/setup-uv@v6
      - run: sudo apt-get update && sudo apt-get install -y xvfb openbox
      - run: .ci/versions ${{ matrix.versions }}

  others:
    runs-on: ${{ matrix.system }}
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        system: [macos-latest, windows-latest]
    env:
      # macOS would ask for permission to read the screen.
      QTOOL_TESTS_MAY_USE_THE_DESKTOP: ${{ matrix.system == 'windows-latest' && '1' || '' }}
      KERAS_TORCH_DEVICE: cpu # a hosted Mac reports a GPU that it cannot use
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: python -m pip install -e ".[jax,torch,cluster,plots,tensorboard,video]" pytest tensorboard pytest-timeout pytest-xdist
      - run: python -m pytest --system --backend jax
      - run: python -m pytest --backend torch tests/learner
      - run: python -m pytest --backend tensorflow tests/learner
