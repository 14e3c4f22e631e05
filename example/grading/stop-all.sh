#!/usr/bin/env bash
# Stops a parameterized job and every job dispatched from it; `nomad job stop`
# alone leaves those running. Nomad's own variables, such as NOMAD_ADDR and
# NOMAD_TOKEN, apply. It is safe to run again.
set -euo pipefail

die() {
	printf '%s: %s\n' "${0##*/}" "$1" >&2
	exit 1
}

usage='usage: stop-all.sh [-purge] [-namespace NAME] JOB'
export NOMAD_NAMESPACE=${NOMAD_NAMESPACE:-default}
purge=false
while (($# > 1)); do
	case $1 in
	-purge) purge=true ;;
	-namespace) NOMAD_NAMESPACE=$2 && shift ;;
	*) die "$usage" ;;
	esac
	shift
done
[[ $# == 1 && -n $1 ]] || die "$usage"
[[ $NOMAD_NAMESPACE =~ ^[a-zA-Z0-9-]+$ ]] || die 'name one namespace, with no wildcard'
# Nomad's command line trims white space, and would then stop another job.
[[ $1 != *[[:space:]]* ]] || die "a job's ID has no white space"

# The templates read the ID from the environment, so no character in it is special.
export JOB=$1
parent='eq .ID (sprig_env "JOB")'
child='eq .ParentID (sprig_env "JOB")'
left='not (or .Stop (eq .Status "dead"))'

# hex_if is a template that prints field $2 if condition $1 holds.
# It prints in hex, as a submitter may choose part of a child's ID.
hex_if() {
	echo "{{if $1}}{{printf \"% x\" $2}}{{println}}{{end}}"
}

# list sets `ids` to the jobs for which a template's condition holds.
list() {
	local listed line
	listed=$(nomad job inspect -t "{{range .}}$(hex_if "$1" .ID){{end}}")
	ids=()
	while read -r line; do
		if [[ -n $line ]]; then
			printf -v line '%b' "\\x${line// /\\x}"
			ids+=("$line")
		fi
	done <<<"$listed"
}

# stop takes few at a time, since Nomad limits the connections from one address.
stopped=0
stop() {
	list "$1"
	if ((${#ids[@]} > 0)); then
		printf '%s\0' "${ids[@]}" | xargs -0 -n 25 nomad job stop -detach -yes "${@:2}" -- >/dev/null
		stopped=$((stopped + ${#ids[@]}))
	fi
}

# await_children returns once no node has a child's task left to end.
await_children() {
	local children live waited
	# Nomad calls an allocation failed as soon as one task is, before its score task has run.
	# shellcheck disable=SC2016 # $alive is the template's.
	local busy='or (eq .ClientStatus "pending" "running") (and (eq .ClientStatus "failed") $alive)' \
		alive='{{$alive := false}}{{range .TaskStates}}{{if eq .State "pending" "running"}}{{$alive = true}}{{end}}{{end}}'
	children=$(nomad job inspect -t "{{range .}}$(hex_if "$child" .ID){{end}}")
	for ((waited = 0; waited < 15 * 60; waited++)); do
		live=$(nomad alloc status -t "{{range .}}$alive$(hex_if "$busy" .JobID){{end}}")
		if [[ -z $live ]] || ! grep -qxFf <(echo "$children") <<<"$live"; then return; fi
		if ((waited == 2)); then echo 'Waiting for the last tasks to end before the purge.' >&2; fi
		sleep 1
	done
	die 'the jobs are stopped but not purged, as a task has not ended in 15 minutes: look at its node, or use nomad job stop -purge'
}

list "or (and ($parent) .ParameterizedJob) ($child)"
((${#ids[@]} > 0)) || die "namespace $NOMAD_NAMESPACE has no parameterized job $(printf %q "$JOB"), nor a child of one"

# The parent goes first, which ends dispatching. The rounds catch dispatches that were under way.
stop "and ($parent) ($left)"
stopped=0
while :; do
	before=$stopped
	# Children that Nomad has not placed go before the others, whose room they would take.
	stop "and ($child) ($left) (eq .Status \"pending\")"
	stop "and ($child) ($left) (ne .Status \"pending\")"
	((stopped > before)) || break
done
if $purge; then
	# A node can miss a purge, and its tasks would then run on with no job to show for them.
	await_children
	stop "and ($parent) (not ($left))" -purge
	stopped=0
	stop "and ($child) (not ($left))" -purge
fi
printf 'Stopped %q and %d of its children.\n' "$JOB" "$stopped"
