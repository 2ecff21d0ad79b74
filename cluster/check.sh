#!/usr/bin/env bash
# Checks the deployment files: the parts that are named, or both. A part fails if its tools are missing.
#   units    Verifies the systemd units with systemd-analyze.
#   compose  Runs the Compose file through the death of its leader. It needs no registry, since the base image is made of
#            this machine's own programs.
# Usage: cluster/check.sh [PATH-TO-ALLOT [PART...]]
set -euo pipefail
allot=$(realpath "${1:-target/release/allot}")
parts=("${@:2}")
[ ${#parts[@]} -gt 0 ] || parts=(units compose)
here=$(dirname "$(realpath "$0")")
dir=$(mktemp -d)
trap 'rm -rf "$dir"' EXIT
PATH=$PATH:/usr/sbin

check_units() {
  for unit in "$here"/*.service; do
    sed "s|/usr/local/bin/allot|$allot|" "$unit" >"$dir/${unit##*/}"
  done
  # systemd only warns of a mistyped setting, so warnings fail too. An older systemd does not know DelegateSubgroup.
  if ! complaints=$(systemd-analyze verify "$dir"/*.service 2>&1) || grep -v DelegateSubgroup <<<"$complaints" | grep -q allot-; then
    echo "$complaints" >&2
    exit 1
  fi
  echo "The systemd units are valid."
}

compose() { timeout 240 "${tool[@]}" -p "$project" -f "$here/compose.yaml" -f "$dir/isolated.yaml" "$@"; }
client() { compose exec -T n1 allot "$@" </dev/null; }
leader() { client cluster status --json | sed -n 's/.*"leader": "\(.*\)".*/\1/p'; }

# Ships a file to a task, and expects to read it in the task's output.
run_a_job() {
  local output
  output=$(client run --file /etc/hostname#name -- cat name)
  [ "$output" = "$(compose exec -T n1 cat /etc/hostname </dev/null)" ]
}

clean_up() {
  local status=$?
  [ "$status" -eq 0 ] || compose logs --no-color --tail 40 >&2 || true
  compose down --volumes --timeout 0 >/dev/null 2>&1 || echo "Could not remove the Compose project $project." >&2
  docker rmi "$ALLOT_IMAGE" "$HAPROXY_IMAGE" >/dev/null 2>&1 || true
  rm -rf "$dir"
  exit "$status"
}

build_images() {
  mkdir -p "$dir"/base/{bin,tmp} "$dir/context"
  chmod 1777 "$dir/base/tmp"
  for program in sh mkdir chown cat haproxy; do
    cp "$(command -v "$program")" "$dir/base/bin/"
  done
  ldd "$allot" "$dir"/base/bin/* | awk '/^\t/' | grep -o '/[^ ]*' | sort -u | xargs cp --parents -t "$dir/base"
  tar -C "$dir/base" --owner 0 --group 0 -c . | docker import -c 'ENV PATH=/usr/local/bin:/bin' - "$HAPROXY_IMAGE" >/dev/null
  strip -o "$dir/context/allot" "$allot"
  docker build --quiet --force-rm --network none --build-arg "BASE=$HAPROXY_IMAGE" -t "$ALLOT_IMAGE" \
    -f "$here/Dockerfile" "$dir/context" >/dev/null
}

check_compose() {
  tool=(docker compose)
  docker compose version >/dev/null 2>&1 || tool=(docker-compose)
  project=allot-check-$$-$RANDOM
  export ALLOT_IMAGE=$project HAPROXY_IMAGE=$project-base ALLOT_PORT=0 COMPOSE_HTTP_TIMEOUT=180
  echo 'networks: {default: {internal: true}}' >"$dir/isolated.yaml"
  trap clean_up EXIT
  build_images

  compose up -d
  run_a_job
  first=$(leader)
  compose kill "${first:?there is no leader}"
  run_a_job
  # With one of three already gone, the next job needs the first to have come back.
  compose start "$first"
  second=$(leader)
  compose stop "${second:?there is no leader}"
  run_a_job
  echo "Compose ran jobs before and after $first was killed, and after $second was stopped."
}

for part in "${parts[@]}"; do
  case $part in
    units) check_units ;;
    compose) check_compose ;;
    *) echo "There is no part '$part'. The parts are: units compose" >&2 && exit 2 ;;
  esac
done
