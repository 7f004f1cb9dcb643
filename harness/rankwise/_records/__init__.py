"""What outlives a run: run records and repro bundles, and the reports and reruns made of them.

`schema` is the stored form. `tape`, `opened`, `evidence`, `sources` and `capture` fill it while
tests run; `archive` and `runlog` store it; `rerun` and `replay` run it again; `results`, `page`
and `summary` show it.
"""
