name: Wheels

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheel:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, macos-latest, macos-15-intel, windows-latest]
    runs-on: ${{ matrix.os }}
    steps:
      - uses: actions/checkout@v6
      # Builds the wheel and runs the demo from it; the settings are in pyproject.toml.
      - run: pipx run "cibuildwheel==4.*"
      - uses: actions/upload-artifact@v5
        with:
          name: wheel-${{ matrix.os }}
          path: wheelhouse/*.whl

  sdist:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v6
      - run: .ci/install
      - uses: actions/upload-artifact@v5
        with:
          name: sdist
          path: dist/*.tar.gz
