name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  checks:
    uses: ./.github/workflows/checks.yaml

  release:
    needs: checks
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
      - run: rustup toolchain install 1.95 --profile minimal && rustup default 1.95
      - name: Check that the tag is the version
        run: |
          grep -qxF "version = \"${GITHUB_REF_NAME#v}\"" Cargo.toml
          grep -qxF "version: ${GITHUB_REF_NAME#v}" charts/kube-pbs/Chart.yaml
          grep -qxF "appVersion: ${GITHUB_REF_NAME#v}" charts/kube-pbs/Chart.yaml
      - run: cargo xtask dist
      - run: gh release create "$GITHUB_REF_NAME" --verify-tag --notes-file CHANGELOG.md target/*/dist/*
        env:
          GH_TOKEN: ${{ github.token }}
