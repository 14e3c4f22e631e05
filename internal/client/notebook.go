package client

import (
	"context"
	"net/url"
	"slices"
	"strings"
)

const notebookPort = "jupyter"

// startNotebook makes the token inside the task, and keeps it and Jupyter's own copies of it in /secrets,
// which Nomad's API does not show. Kernels talk over sockets there: on loopback, other tasks could listen in.
// Jupyter's warnings would put addresses in the logs, token and all.
const startNotebook = `export JUPYTER_RUNTIME_DIR=/secrets/jupyter JUPYTER_TOKEN_FILE=/secrets/token; unset JUPYTER_TOKEN
command -v "$1" >/dev/null || { echo "The task has no $1. Give an -image with JupyterLab, or name it: gpushare notebook -- /opt/conda/bin/jupyter lab" >&2; exit 127; }
[ -s /secrets/token ] || { read -r token </proc/sys/kernel/random/uuid && printf %s "$token" >/secrets/token; } || exit
rm -rf /secrets/jupyter; ` + goHome + `exec "$@" --port="$NOMAD_PORT_jupyter" --ServerApp.port_retries=0 \
  --ServerApp.allow_remote_access=True --KernelManager.transport=ipc --no-browser --allow-root --log-level=ERROR`

// askNotebook succeeds once the server listens.
const askNotebook = `set -- /secrets/jupyter/jpserver-*.json; [ -e "$1" ] && echo "$NOMAD_HOST_ADDR_jupyter" && cat /secrets/token`

func (j *Job) notebookServer() []string {
	command, address := j.Command, `"$NOMAD_IP_jupyter"`
	if len(command) == 0 {
		command = []string{"jupyter", "lab"}
	}
	if j.Network == "bridge" {
		address = "0.0.0.0"
	}
	return slices.Concat([]string{"/bin/sh", "-c", startNotebook + " --ip=" + address, "sh"}, command)
}

// Address waits for the notebook's server, and returns its address with the token.
func (s *Session) Address(ctx context.Context) (string, error) {
	out, err := s.awaitScript(ctx, askNotebook)
	host, token, _ := strings.Cut(out, "\n")
	address := url.URL{Scheme: "http", Host: host, Path: "/lab", RawQuery: url.Values{"token": {token}}.Encode()}
	return address.String(), err
}
