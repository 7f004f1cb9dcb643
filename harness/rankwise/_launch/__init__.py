"""Starts and ends processes.

    runner (pytest)
    └─ keeper                  outlives the runner just long enough to clean up
       ├─ root template        has imported torch
       │  └─ module template   has imported one test module
       │     └─ ranks
       └─ fresh ranks          where forking is unsafe

The keeper and the templates are nurseries: each starts children on request and reports their exits.
"""
