# CONTRIBUTING.md lists the variables and the secret that this needs.
name: Release

on:
  push:
    tags: ["v*"]

permissions: {}

env:
  REGISTRY: ${{ vars.REGISTRY }}
  IMAGE: ${{ vars.REGISTRY }}/${{ vars.REGISTRY_PATH }}/outgate
  CHARTS: oci://${{ vars.REGISTRY }}/${{ vars.REGISTRY_PATH }}/charts
  REGISTRY_USER: ${{ vars.REGISTRY_USER || github.actor }}

jobs:
  test:
    permissions:
      contents: read
    uses: ./.github/workflows/test.yaml

  wheel:
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: make .venv/ready
      - name: Check the tag, and take its notes from the changelog
        run: |
          version=${GITHUB_REF_NAME#v}
          test "$(.venv/bin/outgate --version)" = "outgate, version $version"
          mkdir dist
          awk -v version="$version" '/^## /{ wanted = ($2 == version); next } wanted' CHANGELOG.md >dist/notes.md
          test -s dist/notes.md
      - run: .venv/bin/uv build --no-build-isolation --out-dir dist
      - uses: actions/upload-artifact@v4
        with:
          name: wheel
          path: dist/

  image-and-chart:
    needs: [test, wheel]
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    environment: release
    permissions:
      contents: read
      packages: write
    steps:
      - name: Check the variables
        env:
          REGISTRY_PATH: ${{ vars.REGISTRY_PATH }}
        run: ': "${REGISTRY:?set this repository variable}" "${REGISTRY_PATH:?set this repository variable}"'
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: docker/setup-qemu-action@v3
        with:
          platforms: arm64
      - uses: docker/setup-buildx-action@v3
      - name: Log in
        env:
          PASSWORD: ${{ secrets.REGISTRY_PASSWORD || github.token }}
        run: |
          docker login "$REGISTRY" --username "$REGISTRY_USER" --password-stdin <<<"$PASSWORD"
          helm registry login "$REGISTRY" --username "$REGISTRY_USER" --password-stdin <<<"$PASSWORD"
      - name: Build and push both images, with their SBOMs and provenance
        run: |
          mkdir dist
          for target in "" sidecar; do
            suffix=${target:+-$target}
            tag=$IMAGE:${GITHUB_REF_NAME#v}$suffix
            docker buildx build --platform linux/amd64,linux/arm64 --sbom=true --provenance=mode=max --push --tag "$tag" \
              --label "org.opencontainers.image.source=$GITHUB_SERVER_URL/$GITHUB_REPOSITORY" \
              --label "org.opencontainers.image.revision=$GITHUB_SHA" ${target:+--target "$target"} .
            for machine in amd64 arm64; do
              docker run --rm --pull always --platform "linux/$machine" "$tag" --version
              docker buildx imagetools inspect "$tag" --format "{{ json (index .SBOM \"linux/$machine\").SPDX }}" \
                >"dist/outgate$suffix-image-$machine.spdx.json"
            done
          done
      - name: Package and push the chart, pointed at those images
        env:
          RUNBOOK: ${{ github.server_url }}/${{ github.repository }}/blob/${{ github.ref_name }}/docs/runbook.md
        run: |
          yq -i '.image.repository = strenv(IMAGE) | .monitoring.runbookUrl = strenv(RUNBOOK)' charts/outgate/values.yaml
          yq -i '.annotations."outgate.dev/released-image" = strenv(IMAGE) + ":" + .appVersion' charts/outgate/Chart.yaml
          helm lint charts/outgate
          helm package charts/outgate --destination dist
          helm push dist/outgate-*.tgz "$CHARTS"
      - uses: actions/upload-artifact@v4
        with:
          name: image-and-chart
          path: dist/

  publish:
    needs: image-and-chart
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          merge-multiple: true
      - env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: |
          sha256sum outgate-* >SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --verify-tag --notes-file notes.md outgate-* SHA256SUMS
