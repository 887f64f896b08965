"""The checks of `scripts/gpu-check`.

`check` defines what a check and a part are, `scheduler` runs them, `results` records their outcomes
and `processes` starts programs. Every other module holds the checks of one part or a few related
ones, and `parts` lists them.
"""
