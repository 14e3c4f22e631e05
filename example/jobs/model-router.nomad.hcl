# One OpenAI-style address for many models. HAProxy sends each request to the service that is
# tagged "model=NAME", where NAME is the "model" of the request's JSON body. It lists the models
# itself, so that none wakes for that. It asks for no key: keep it on a network that you trust.

variable "image" {
  default = "haproxy:2.6"
}

variable "port" {
  default = 8000
}

# A request's "model" must lie within this much of its body. Each request can take as much RAM.
variable "body_mib" {
  default = 16
}

job "model-router" {
  group "model-router" {
    network {
      port "http" {
        static = var.port
      }
    }

    task "haproxy" {
      driver = "gpushare" # with no gpu block, it takes no card

      config {
        image      = var.image
        entrypoint = ["haproxy"]
        args       = ["-W", "-db", "-f", "/local/haproxy.cfg"]
      }

      # At SIGUSR2 HAProxy reads this again, and lets the requests in flight finish. It misses a signal
      # that comes during a reload, so keep all in one template, and keep the wait.
      # A model's name appears only as a hash or in base64, so it is never read as configuration.
      template {
        destination   = "local/haproxy.cfg"
        change_mode   = "signal"
        change_signal = "SIGUSR2"
        splay         = "0s"

        # The services' shutdown_delay must be well above this.
        wait {
          min = "2s"
          max = "4s"
        }

        data = <<-EOT
          {{- range nomadServices }}{{ range .Tags }}{{ if regexMatch "^model=." . }}
            {{- $name := regexReplaceAll "^model=" "" . }}
            {{- scratch.MapSet "names" $name $name }}
            {{- scratch.MapSet "entries" $name (printf `{"id": %s, "object": "model", "created": 0, "owned_by": "nomad"}` (toJSON $name)) }}
          {{- end }}{{ end }}{{ end }}
          {{- $list := printf `{"object": "list", "data": [%s]}` (scratch.MapValues "entries" | sprig_join ", ") -}}

          global
            maxconn 256
            tune.bufsize ${var.body_mib * 1024 * 1024}

          defaults
            mode http
            # A connection that was kept open would go on with the addresses from before a reload.
            option httpclose
            option forwardfor
            retries 2
            option redispatch 1
            timeout connect 5s
            timeout http-request 1m
            timeout client 5m
            # This covers a wake and a whole answer. No health check is needed: a service's port is always open.
            timeout server 1h

          frontend models
            bind {{ env "NOMAD_ADDR_http" }}
            http-request return status 200 content-type application/json lf-string "%[str({{ base64Encode $list }}),b64dec]" if METH_GET { path /v1/models }
            http-request wait-for-body time 1m
            http-request set-var(txn.model) req.body,json_query('$.model')
            use_backend %[var(txn.model),sha2(256),hex,lower]
            default_backend unknown

          backend unknown
            http-request return status 404 content-type application/json string '{"error": {"code": "model_not_found", "message": "No service has this model. /v1/models lists those that there are."}}' if { var(txn.model) -m found }
            http-request return status 400 content-type application/json string '{"error": {"code": "no_model", "message": "The body must be JSON that names a model within its first ${var.body_mib} MiB, and before anything that is over 20 levels deep."}}'

          {{ range $name := scratch.MapValues "names" }}{{ $tag := print "model=" $name }}
          backend {{ sha256Hex $name }}
            balance leastconn
            {{- range nomadServices }}{{ if .Tags | contains $tag }}{{ range nomadService .Name }}
            {{- if and (.Tags | contains $tag) .Port (regexMatch "^[0-9a-f.:]+$" .Address) }}
            server {{ sha256Hex .ID }} {{ .Address }}:{{ .Port }} init-addr none{{ if .Tags | contains "canary" }} backup{{ end }}
            {{- end }}{{ end }}{{ end }}{{ end }}
          {{ end }}
        EOT
      }

      resources {
        cpu    = 200
        memory = 1024
      }
    }
  }
}
