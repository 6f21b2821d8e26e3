#!/bin/sh
# An activity worker with no Python in it. It serves `shout`, which a workflow calls as
# `await remote_activity("shout", returns=str)("hello")`.
# Run it with PERDURE_SERVER_URL and a worker's key in PERDURE_API_KEY.

post() { # PATH, with the body on stdin
    curl --silent --show-error --fail --header "Authorization: Bearer $PERDURE_API_KEY" \
        --data-binary @- "$PERDURE_SERVER_URL/tasks/$1"
}

while :; do
    task=$(echo '{"activities": ["shout"]}' | post poll) || { sleep 1; continue; }
    [ -n "$task" ] || continue # nothing came in time
    id=$(printf %s "$task" | jq -r .task_id)
    if answer=$(printf %s "$task" | jq '{result: (.args[0] | ascii_upcase)}' 2>&1); then
        printf %s "$answer" | post "$id/complete"
    else
        printf %s "$answer" | jq --raw-input --slurp '{message: .}' | post "$id/fail"
    fi
done
