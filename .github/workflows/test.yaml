name: Test

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 40
    container:
      # The tests install Debian's programs, and make network namespaces.
      image: python:3.14-bookworm
      options: --privileged --init --sysctl net.ipv6.conf.all.disable_ipv6=0
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
          micromamba-binary-path: /usr/local/bin/micromamba
      - uses: actions/setup-node@v4
        with:
          node-version: 26
      - run: make lint
      # The tests' own cluster needs cgroup v1, which hosted runners lack. The next job has the cluster.
      - run: tests/run.sh -n logical --dist loadfile --ignore tests/cluster

  cluster:
    runs-on: ubuntu-24.04
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: helm/kind-action@v1
        with:
          cluster_name: kind
      - run: make .venv/ready
      - run: docker build -t outgate:test . && kind load docker-image outgate:test
      - run: docker build --target sidecar -t outgate:test-sidecar . && kind load docker-image outgate:test-sidecar
      - run: OUTGATE_TEST_KUBECONFIG="$HOME/.kube/config" .venv/bin/pytest tests/cluster

  wheels:
    # The image has no compiler, so every locked dependency needs a wheel for both architectures.
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: pipx install "$(grep -o '^uv==[^ ]*' requirements/dev.txt)"
      - run: |
          for machine in x86_64 aarch64; do
            uv pip install --dry-run --target "$RUNNER_TEMP/none" --python-version "$(cat .python-version)" \
              --python-platform "$machine-manylinux_2_36" --only-binary :all: --require-hashes -r requirements/runtime.txt
          done
