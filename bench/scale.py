"""The limits on memory, growth and stalls, each at its stated size and at a tenth of it."""

import argparse
import json
import sys

from apart import add_folder_option, scratch
from database import THROWAWAY, add_postgres_option
from limits import (
    archiving,
    crowded,
    experiments,
    fleet,
    history,
    importing,
    keys,
    memory,
    parked,
    payloads,
    quotas,
    real,
    redaction,
    sessions,
    sharing,
    spending,
    steps,
    undos,
    viewing,
)

MEASURES = {
    "in_flight": memory.in_flight,
    "waiting": memory.waiting,
    "parked": parked.parked,
    "in_a_row": memory.in_a_row,
    "experiment": experiments.many_runs,
    "long_flow": steps.long_flow,
    "undos": undos.many_writes,
    "long_session": sessions.long_session,
    "spending": spending.spending,
    "quotas": quotas.overhead,
    "many_labels": quotas.many_values,
    "many_keys": keys.many_keys,
    "large_store": history.large_store,
    "checkpoints": crowded.checkpoints,
    "one_run": crowded.one_run,
    "two_processes": sharing.two_processes,
    "one_store": archiving.one_store,
    "two_hosts": fleet.two_hosts,
    "large_database": fleet.large_store,
    "one_database": fleet.one_database,
    "viewer": viewing.many_runs,
    "airline": real.airline,
    "graph": real.graph,
    "payload": payloads.large_payload,
    "redaction": redaction.near_misses,
    "import": importing.import_time,
    "help": importing.help_time,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=MEASURES, help="default: all")
    parser.add_argument("--tenth", action="store_true", help="leave out the full sizes")
    real.add_data_options(parser)
    add_folder_option(parser)
    add_postgres_option(parser, default=THROWAWAY)
    options = parser.parse_args()
    rows = []
    for name in options.only or MEASURES:
        for share in (0.1,) if options.tenth else (0.1, 1):
            with scratch(options.folder) as folder:
                for figure in MEASURES[name](share, folder, options):
                    print(f"{name:<16}{figure}", flush=True)
                    rows.append({"measure": name, "share": share, **figure._asdict()})
    (options.folder / "scale.json").write_text(json.dumps(rows, indent=2))
    return any(row["limit"] is not None and row["value"] > row["limit"] for row in rows)


if __name__ == "__main__":
    sys.exit(main())
