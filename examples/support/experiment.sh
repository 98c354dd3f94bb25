#!/bin/sh
# Would this folder's agent have paid other refunds last week? A job for each pull request.
#
# sh experiment.sh STORE BASE [OPTION...]
#
# STORE is a copy of the service's store, from `affidavit backup`, and BASE the commit in service.
set -eu
store=${1:?Name a copy of the store} base=${2:?Name the commit that is in service}
shift 2

old=$(mktemp -d)
trap 'rm -rf "$old"' EXIT
git archive --output "$old/code.tar" "$base" .
tar -xf "$old/code.tar" -C "$old"

affidavit experiment flows.py:chat --baseline "$old/flows.py:chat" \
    --store "$store" --since 7d --limit 500 --usd 5 --tolerate 0.02 \
    --junit reports/experiment.xml --html reports/experiment.html "$@"
