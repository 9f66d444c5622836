name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    # The emulated guest boots Debian's kernel, and the tests make network namespaces.
    runs-on: ubuntu-latest
    container:
      image: rust:1.95-bookworm
      options: --privileged --shm-size 8g --ulimit memlock=-1
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: |
          git config --global --add safe.directory "$PWD"
          rustup component add clippy rustfmt
          rustup toolchain install nightly --profile minimal
      - run: .ci/run
