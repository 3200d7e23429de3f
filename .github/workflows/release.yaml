# A tag such as v0.1.0 becomes a draft release with Linux binaries and the Helm chart.
name: release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  build:
    strategy:
      matrix:
        include:
          # The oldest runners, since a binary needs a C library as new as its builder's.
          - {runner: ubuntu-22.04, arch: amd64}
          - {runner: ubuntu-22.04-arm, arch: arm64}
    runs-on: ${{ matrix.runner }}
    env:
      RUSTUP_TOOLCHAIN: "1.95"
      ARCH: ${{ matrix.arch }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
      - run: deploy/build-release dist
      - name: Check that the tag is the binary's version
        run: diff <(dist/kubeveil --version) <(echo "kubeveil ${GITHUB_REF_NAME#v}")
      - name: Pack
        run: |
          cp LICENSE dist
          dist/kubeveil schema > dist/config.schema.json
          tar -C dist -czf "kubeveil-$GITHUB_REF_NAME-linux-$ARCH.tar.gz" kubeveil LICENSE config.schema.json
      - uses: actions/upload-artifact@v4
        with:
          name: linux-${{ matrix.arch }}
          path: kubeveil-*.tar.gz
          if-no-files-found: error

  publish:
    needs: build
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/download-artifact@v4
        with:
          path: dist
          merge-multiple: true
      - run: helm package deploy/chart --destination dist
      - run: sha256sum -- * > ../SHA256SUMS
        working-directory: dist
      - run: gh release create "$GITHUB_REF_NAME" --draft --verify-tag --generate-notes dist/* SHA256SUMS
        env:
          GH_TOKEN: ${{ github.token }}
