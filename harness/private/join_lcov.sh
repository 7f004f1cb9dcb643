#!/usr/bin/env bash
# Serves --combined_report=lcov. LCOV's readers add up the records of one source file.
set -euo pipefail
for argument; do
  case $argument in
    --reports_file=*) reports=${argument#*=} ;;
    --output_file=*) output=${argument#*=} ;;
  esac
done
while IFS= read -r report || [[ -n $report ]]; do
  [[ $report == */baseline_coverage.dat ]] || cat "$report"
done <"$reports" >"$output"
