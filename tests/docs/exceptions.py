"""The blocks that the ordinary tests don't run, by page and first line, and why."""

NEED_THE_FLEET = {
    ("scaling.md", 'executor = af.RayExecutor("auto")'): "Ray",
    ("scaling.md", 'payloads = af.S3PayloadStore("s3://bucket/payloads")'): "S3",
}
"""tests/docs/test_fleet.py runs these."""

NEVER_RUN = {
    ("README.md", "python3 scripts/dev.py example"): "It installs, and then runs these tests.",
    ("performance.md", "affidavit stress --runs 1000 --concurrency 100 --steps 10"): (
        "It is a benchmark. tests/host/cli/test_stress.py runs a small one."
    ),
    ("simulator.md", "python tests/simulation/run.py --seeds 10000 --jobs 2"): (
        "They are development commands, and the first takes many minutes."
    ),
    ("viewer.md", "pip install './affidavit[ui]'"): "It installs, and then serves until stopped.",
}

LEFT_OUT = NEED_THE_FLEET | NEVER_RUN
