// Package nomadplugin speaks Nomad's plugin protocol and hands plain Go values
// to a task driver or a device plugin.
package nomadplugin

import (
	"cmp"
	"context"
	"errors"
	"os"
	"os/signal"
	"strings"
	"syscall"

	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/go-plugin"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/gpushare/gpushare/internal/nomadplugin/pb"
	"github.com/gpushare/gpushare/internal/size"
	"github.com/gpushare/gpushare/internal/version"
)

// name is what a job's `driver` key takes.
const name = "gpushare"

// Configurable is what both kinds of plugin have in common.
type Configurable interface {
	// Schema describes the plugin's block in the agent's config.
	Schema() Schema
	// Configure must have no side effects: Nomad launches each plugin three
	// times when it starts, and keeps only the last.
	Configure(Config, Host) error
}

// Host is what the agent says about its machine.
type Host struct {
	// CoreMHz is the speed of an average core, or 0 before Nomad 1.7.
	CoreMHz float64
}

// Logger writes lines that the agent merges into its own log.
func Logger() hclog.Logger {
	return hclog.New(&hclog.LoggerOptions{Level: hclog.Debug, Output: os.Stderr, JSONFormat: true})
}

// ServeDriver serves a task driver until Nomad ends it.
func ServeDriver(d Driver) {
	serve(pb.PluginInfoReply_DRIVER, d, func(s *grpc.Server) { pb.RegisterDriverServer(s, &driverServer{driver: d}) })
}

// ServeDevice serves a device plugin until Nomad ends it.
func ServeDevice(d DevicePlugin) {
	serve(pb.PluginInfoReply_DEVICE, d, func(s *grpc.Server) { pb.RegisterDevicePluginServer(s, &deviceServer{plugin: d}) })
}

func serve(kind pb.PluginInfoReply_Kind, c Configurable, register func(*grpc.Server)) {
	// A killed agent leaves our stderr broken. Logging must not end a driver
	// that the next agent will reattach to.
	signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE)

	plugin.Serve(&plugin.ServeConfig{
		HandshakeConfig: plugin.HandshakeConfig{
			ProtocolVersion:  2,
			MagicCookieKey:   "NOMAD_PLUGIN_MAGIC_COOKIE",
			MagicCookieValue: "e4327c2e01eabfd75a8a67adb114fb34a757d57eee7728d857a8cec6e91a7255",
		},
		Plugins: plugin.PluginSet{
			"base": service{register: func(s *grpc.Server) {
				pb.RegisterBasePluginServer(s, &baseServer{kind: kind, plugin: c})
			}},
			strings.ToLower(kind.String()): service{register: register},
		},
		GRPCServer: plugin.DefaultGRPCServer,
		Logger:     Logger(),
	})
}

// service adapts one gRPC service to go-plugin.
type service struct {
	plugin.NetRPCUnsupportedPlugin
	register func(*grpc.Server)
}

func (s service) GRPCServer(_ *plugin.GRPCBroker, server *grpc.Server) error {
	s.register(server)
	return nil
}

func (service) GRPCClient(context.Context, *plugin.GRPCBroker, *grpc.ClientConn) (any, error) {
	return nil, errors.ErrUnsupported
}

type baseServer struct {
	pb.UnimplementedBasePluginServer
	kind   pb.PluginInfoReply_Kind
	plugin Configurable
}

func (s *baseServer) PluginInfo(context.Context, *emptypb.Empty) (*pb.PluginInfoReply, error) {
	return &pb.PluginInfoReply{Kind: s.kind, ApiVersions: []string{"v0.1.0"}, Version: version.Number, Name: name}, nil
}

func (s *baseServer) ConfigSchema(context.Context, *emptypb.Empty) (*pb.SchemaReply, error) {
	return &pb.SchemaReply{Spec: s.plugin.Schema().spec()}, nil
}

func (s *baseServer) SetConfig(_ context.Context, r *pb.SetConfigRequest) (*emptypb.Empty, error) {
	host := Host{CoreMHz: coreMHz(r.GetAgent().GetClient().GetTopology())}
	return &emptypb.Empty{}, s.plugin.Configure(r.GetMsgpack(), host)
}

func coreMHz(t *pb.SetConfigRequest_Topology) float64 {
	var cores, total uint64
	for _, c := range t.GetCores() {
		cores++
		total += cmp.Or(c.GetBaseMhz(), c.GetMaxMhz(), c.GetGuessedMhz())
	}
	return float64(cmp.Or(t.GetTotalMhzOverride(), total)) / float64(max(cores, 1))
}

// Attribute is a node or device attribute: a string, an int, a bool or a size.MiB.
type Attribute = any

func attributes(in map[string]Attribute) map[string]*pb.Attribute {
	out := make(map[string]*pb.Attribute, len(in))
	for key, value := range in {
		switch v := value.(type) {
		case int:
			out[key] = &pb.Attribute{Value: &pb.Attribute_Int{Int: int64(v)}}
		case size.MiB:
			out[key] = &pb.Attribute{Value: &pb.Attribute_Int{Int: int64(v)}, Unit: "MiB"}
		case Quantity:
			out[key] = &pb.Attribute{Value: &pb.Attribute_Int{Int: int64(v.Value)}, Unit: v.Unit}
		case bool:
			out[key] = &pb.Attribute{Value: &pb.Attribute_Flag{Flag: v}}
		case string:
			out[key] = &pb.Attribute{Value: &pb.Attribute_Text{Text: wireText(v)}}
		}
	}
	return out
}

// wireText keeps a stray byte, as in a process's name, from failing the whole reply.
func wireText(s string) string { return strings.ToValidUTF8(s, "\uFFFD") }
