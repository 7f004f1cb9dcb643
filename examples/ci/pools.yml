# A GitHub Actions workflow that runs every hardware's targets on a team's pools.
# Copy it to .github/workflows/. It has not run on GitHub.
#
# It needs the variable POOL_ENDPOINT (grpcs://HOST:PORT), and three secrets that hold the files
# ca.crt, client.crt and client.key of the server's --tls directory.
name: pools

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

# A cancelled run frees its devices.
concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    # The runner needs no accelerator, but room for each hardware's runtime: about 30 GB.
    runs-on: [self-hosted, linux, x64]
    # A fork's pull request gets no secrets, and must not run code on the workers.
    if: github.event_name == 'push' || github.event.pull_request.head.repo.full_name == github.repository
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4

      - name: Name the pools
        env:
          ENDPOINT: ${{ vars.POOL_ENDPOINT }}
          CA: ${{ secrets.POOL_CA_CRT }}
          CERTIFICATE: ${{ secrets.POOL_CLIENT_CRT }}
          KEY: ${{ secrets.POOL_CLIENT_KEY }}
        run: |
          umask 077
          printf '%s\n' "$CA" >"$RUNNER_TEMP/ca.crt"
          printf '%s\n' "$CERTIFICATE" >"$RUNNER_TEMP/client.crt"
          printf '%s\n' "$KEY" >"$RUNNER_TEMP/client.key"
          cat >user.bazelrc <<END
          build:remote --remote_executor=$ENDPOINT
          build:remote --tls_certificate=$RUNNER_TEMP/ca.crt
          build:remote --tls_client_certificate=$RUNNER_TEMP/client.crt
          build:remote --tls_client_key=$RUNNER_TEMP/client.key
          END

      - name: Test on cpu, cuda and xpu
        run: ./bazelw test //suites/... --config=all --config=remote

      - name: Write the report
        if: ${{ !cancelled() }}
        run: ./bazelw run //:rankwise -- report --markdown - >>"$GITHUB_STEP_SUMMARY"

      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: test-results
          path: |
            rankwise-report.html
            bazel-testlogs/suites/
