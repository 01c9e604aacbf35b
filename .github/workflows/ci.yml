name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    name: Python ${{ matrix.python }}
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.12", "3.13", "3.14"]
    container:
      # .ci/run installs its system packages by their names in Debian 12.
      image: python:${{ matrix.python }}-bookworm
      # The tests kill processes, and something must reap the children that those leave.
      options: --init
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0 # the upgrade tests run the code of the last release
          persist-credentials: false
      # The checkout belongs to another user than the container's, so git would refuse to read it.
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - run: .ci/run
