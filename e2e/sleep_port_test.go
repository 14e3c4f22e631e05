package e2e

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/hashicorp/nomad/api"
	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/internal/testbed/imagetest"
	"github.com/gpushare/gpushare/internal/testbed/rig"
)

// A request reaches its own task, wherever that listens and whatever else does.

// beforeListening has the service run these commands once it has loaded.
func beforeListening(j rig.Job, commands string) rig.Job {
	j.Shell = strings.Replace(j.Shell, "exec perl", commands+"; exec perl", 1)
	return j
}

func awaitFile(path string) string { return "until [ -e " + path + " ]; do sleep 0.1; done" }

// listensOn gives the service's port a `to`, and its program an address of its own.
func listensOn(j rig.Job, to int, address string) rig.Job {
	j.Group = fmt.Sprintf("network {\nport \"http\" {\nto = %d\n}\n}", to)
	return beforeListening(j, "export LISTEN="+address)
}

func TestServicesThatWakeTogetherAnswerOnlyTheirOwnRequests(t *testing.T) {
	n := startNode(t, rig.NodeConfig{Cards: twoCards})
	var services []sleeper
	for range 24 {
		// No wake listens until all have their ports.
		services = append(services, n.sleeper(beforeListening(n.sleeperJob(1, ""), `[ $GPUSHARE_ATTEMPT = 1 ] || `+awaitFile(n.signal("all")))))
	}
	for _, s := range services {
		s.awaitHealthy()
	}
	out, err := n.gpushare("sleep", "-all")
	must.NoError(t, err, must.Sprint(out))
	n.awaitLoad(0, 0)

	var asking sync.WaitGroup
	for _, s := range services {
		asking.Go(func() {
			if status, body, err := s.get("/"); body != s.ID+" attempt 2\n" {
				t.Errorf("%s answered %d %q (%v)", s.ID, status, body, err)
			}
		})
	}
	n.awaitLoad(24, 0)
	n.raise("all")
	asking.Wait()
}

// Nomad lists a service as soon as its task has started.
func TestServingHoldsARequestThatComesDuringThePull(t *testing.T) {
	n, registry := startNode(t, rig.NodeConfig{Cards: oneCard}), imagetest.NewRegistry(t)
	image := registry.Push(t, "server:1", scriptImage(t, answerAll, programLayer(t, "perl")))
	resume := registry.StallBlobs()
	listed := func(keys string) sleeper {
		s := n.sleeper(rig.Job{
			Type: "service", Group: httpPort,
			Config: imageKey(image.Ref) + gpuBlock(`memory = "1GiB"`) + "sleep {\nport = \"http\"\n" + keys + "\n}",
		})
		s.await(func(a rig.Alloc) bool { return a.ClientStatus == api.AllocClientStatusRunning })
		return s
	}
	s, tcp := listed(`ignore_paths = ["/health"]`), listed(`protocol = "tcp"`)

	// An open port would pass a TCP service's check, and its deployment would stop the old version.
	_, _, err := tcp.get("/")
	must.ErrorIs(t, err, syscall.ECONNREFUSED)

	request, err := net.Dial("tcp", strings.TrimPrefix(s.url, "http://"))
	must.NoError(t, err)
	context.AfterFunc(patient(t), func() { _ = request.Close() })
	_, err = io.WriteString(request, "GET / HTTP/1.0\r\n\r\n")
	must.NoError(t, err)
	s.answers("/health", http.StatusServiceUnavailable)

	resume()
	answer, err := io.ReadAll(request)
	must.NoError(t, err)
	must.StrHasPrefix(t, "HTTP/1.0 200 OK", string(answer))
	tcp.awaitHealthy()
}

func TestAProgramThatTakesAServicesPortGetsNoRequestAndFailsNoStart(t *testing.T) {
	n := startNode(t, rig.NodeConfig{Cards: oneCard})
	// The first attempt of the first start, and of the wake, wait until their port is taken.
	named := n.signal("port-$GPUSHARE_ATTEMPT")
	s := n.sleeper(beforeListening(n.sleeperJob(8, `after = "1s"`), fmt.Sprintf(
		`case $GPUSHARE_ATTEMPT in 1|3) echo $GPUSHARE_PORT >%s.new; mv %[1]s.new %[1]s; %s; esac`, named, awaitFile(n.signal("taken-$GPUSHARE_ATTEMPT")))))
	var reached atomic.Int32
	take := func(attempt string) {
		n.awaitSignal("port-" + attempt)
		port, err := os.ReadFile(n.signal("port-" + attempt))
		must.NoError(t, err)
		listener, err := net.Listen("tcp", "127.0.0.1:"+strings.TrimSpace(string(port)))
		must.NoError(t, err)
		t.Cleanup(func() { _ = listener.Close() })
		go func() {
			_ = http.Serve(listener, http.HandlerFunc(func(http.ResponseWriter, *http.Request) { reached.Add(1) }))
		}()
		n.raise("taken-" + attempt)
	}
	take("1")
	n.awaitAsleep(1)
	answer := s.ask(patient(t), "/")
	take("3")
	must.Eq(t, s.ID+" attempt 4\n", <-answer)
	must.Zero(t, reached.Load())
	must.SliceEmpty(t, s.alloc().Messages("Wake failed"))
}

func TestAServiceThatListensAsUnderDocker(t *testing.T) {
	n := startNode(t, rig.NodeConfig{Cards: oneCard, Prepare: addCNINetwork(t)})
	job := n.sleeperJob(2, "after = \"1s\"\nwake_timeout = \"3s\"")
	patientJob := n.sleeperJob(2, `after = "1s"`)

	t.Run("on the node's network", func(t *testing.T) {
		s := n.in(t).sleeper(listensOn(patientJob, 18091, "0.0.0.0:18091"))
		n.in(t).awaitSleepOf(s)
		s.answers("/", http.StatusOK, s.ID+" attempt 2")
	})
	t.Run("in its group's network", func(t *testing.T) {
		j := listensOn(patientJob, 80, "0.0.0.0:80")
		j.Group = strings.Replace(j.Group, "network {", "network {\nmode = \"cni/test\"", 1)
		s := n.in(t).sleeper(j)
		n.in(t).awaitSleepOf(s)
		eventually(t, func() error { return expect(s.whenRunning().NetworkStatus != nil, "it has no address yet") })
		s.url = "http://" + s.whenRunning().NetworkStatus.Address
		s.answers("/", http.StatusOK, s.ID+" attempt 2")
		// The request has passed the proxy, and so has one from inside the group.
		inside := n.in(t).execIn(s.whenRunning(), "", "perl", "-MIO::Socket::INET", "-e", `$c = IO::Socket::INET->new("127.0.0.1:80"); print $c "GET / HTTP/1.0\r\n\r\n"; print <$c>`)
		must.StrContains(t, inside.stdout, s.ID)
		n.in(t).awaitSleepOf(s)
		must.Eq(t, 3, s.reports("asleep").Service.Requests)
	})
	t.Run("on IPv6 alone", func(t *testing.T) {
		j := beforeListening(patientJob, `export LISTEN="[::]:$GPUSHARE_PORT"`)
		j.Task = strings.NewReplacer("IO::Socket::INET", "IO::Socket::IP", "Listen => 64", "Listen => 64, V6Only => 1").Replace(j.Task)
		n.in(t).sleeper(j).awaitHealthy().answers("/", http.StatusOK)
	})
	t.Run("on another port", func(t *testing.T) {
		s := n.in(t).sleeper(listensOn(job, 18092, "0.0.0.0:18093"))
		s.prints("stdout", "ready")
		s.answers("/", http.StatusServiceUnavailable, "listens on port 18093", "$GPUSHARE_PORT")
		s.event("Not ready yet: it listens on port 18093", "$GPUSHARE_PORT")
	})
	t.Run("on the allocated port", func(t *testing.T) {
		s := n.in(t).sleeper(beforeListening(patientJob, awaitFile(n.signal("asked"))+"; export LISTEN=0.0.0.0:$NOMAD_PORT_http"))
		eventually(t, func() error { _, _, err := s.get("/health"); return err })
		answer := s.ask(patient(t), "/")
		n.in(t).awaitRequests(s, 1)
		n.raise("asked")
		must.StrContains(t, <-answer, "$GPUSHARE_PORT")
		s.fails("May be listening on the wrong port", "$GPUSHARE_PORT")
	})
	t.Run("on a port that its replica shares", func(t *testing.T) {
		j := beforeListening(listensOn(n.sleeperJob(2, ""), 18094, "0.0.0.0:18094"), "export REUSE=1")
		j.Count = 2
		r := n.in(t).submit(j)
		_, message := r.await(rig.Ended).Exit()
		containsAll(t, message, "another program listens on its port 18094", "$GPUSHARE_PORT")
	})
}
