#!/usr/bin/env bash
# Runs the gloo check under torchrun on two "hosts": network namespaces joined by a veth pair,
# each with a /tmp of its own. Then runs it again, kills one host, and checks the ending.
#
#   scripts/two_hosts.sh [arguments for the first check]
#
# Needs Linux, root, ip, and a python on the PATH that has pytest-c10d installed outside /tmp.
set -euo pipefail
name=c10d$$
logs=$(mktemp -d)
PYTEST_C10D_SECRET=$(python -c 'import secrets; print(secrets.token_hex())')
export PYTEST_C10D_SECRET

kill_host() { ip netns pids "$name-$1" | xargs --no-run-if-empty kill -KILL 2>/dev/null || true; }

clean_up() {
  for host in 0 1; do
    kill_host "$host"
    ip netns delete "$name-$host"
  done
  rm -rf "$logs"
}

launch() {
  local host=$1 port=$2
  shift 2
  # `ip netns exec` also gives the command mounts of its own.
  ip netns exec "$name-$host" sh -c 'mount -t tmpfs tmpfs /tmp && cd /tmp && exec "$@"' - \
    env -u TMPDIR -u PYTEST_DEBUG_TEMPROOT timeout 1500 python -m torch.distributed.run \
    --nnodes 2 --node-rank "$host" --nproc-per-node 2 --master-addr 10.0.0.1 --master-port "$port" \
    -m pytest_c10d check gloo -k "not (gloo-5 or gloo-6 or gloo-7 or gloo-8)" "$@"
}

ip netns add "$name-0"
ip netns add "$name-1"
trap clean_up EXIT
ip link add wire netns "$name-0" type veth peer name wire netns "$name-1"
for host in 0 1; do
  ip -n "$name-$host" address add "10.0.0.$((host + 1))/24" dev wire
  ip -n "$name-$host" link set wire up
  ip -n "$name-$host" link set lo up
done

echo "== The gloo check on two hosts"
launch 1 29500 "$@" >"$logs/follower" 2>&1 &
launch 0 29500 "$@"
wait $! || { cat "$logs/follower"; exit 1; }

echo "== The same, with the second host cut off and killed"
launch 1 29501 -v >/dev/null 2>&1 &
launch 0 29501 -v >"$logs/leader" 2>&1 &
leader=$!
until [ "$(grep -c PASSED "$logs/leader")" -ge 5 ]; do
  kill -0 "$leader" 2>/dev/null || { cat "$logs/leader"; exit 1; }
  sleep 0.2
done
# With the wire down first, the leader gets no goodbye, as when a machine loses power.
ip -n "$name-1" link set wire down
kill_host 1
if wait "$leader"; then
  echo "The run passed although a host was lost." >&2
  exit 1
fi
grep "these are the results so far" "$logs/leader" || { cat "$logs/leader"; exit 1; }
