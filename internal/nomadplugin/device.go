package nomadplugin

import (
	"context"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/types/known/emptypb"
	"google.golang.org/protobuf/types/known/timestamppb"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/gpushare/gpushare/internal/nomadplugin/pb"
	"github.com/gpushare/gpushare/internal/size"
)

// DevicePlugin offers devices to Nomad's scheduler.
type DevicePlugin interface {
	Configurable
	// Fingerprint must not return before its context ends: Nomad would disable the plugin.
	Fingerprint(ctx context.Context, send func([]DeviceGroup) error) error
	// Reserve returns the environment and the device nodes of a task that holds these instances.
	Reserve(ids []string) (map[string]string, []Device, error)
	Stats(ctx context.Context, interval time.Duration, send func([]DeviceUsage) error) error
}

// DeviceGroup is a set of like instances. One request is met from one group.
type DeviceGroup struct {
	Vendor, Type, Name string
	Instances          []DeviceInstance
	Attributes         map[string]Attribute
}

// DeviceInstance is unhealthy if it has a Problem.
type DeviceInstance struct{ ID, Problem, PCIBusID string }

// Quantity is an Attribute with one of Nomad's units.
type Quantity struct {
	Value int
	Unit  string
}

// DeviceUsage is the memory in use behind one instance.
type DeviceUsage struct {
	Vendor, Type, Name, Instance string
	Used, Peak, Share            size.MiB
}

type deviceServer struct {
	pb.UnimplementedDevicePluginServer
	plugin DevicePlugin
}

func (s *deviceServer) Fingerprint(_ *emptypb.Empty, out grpc.ServerStreamingServer[pb.DeviceGroups]) error {
	return s.plugin.Fingerprint(out.Context(), func(groups []DeviceGroup) error {
		reply := &pb.DeviceGroups{}
		for _, g := range groups {
			group := &pb.DeviceGroups_Group{Vendor: g.Vendor, Type: g.Type, Name: g.Name, Attributes: attributes(g.Attributes)}
			for _, i := range g.Instances {
				group.Instances = append(group.Instances, &pb.DeviceGroups_Instance{
					Id: i.ID, Healthy: i.Problem == "", Description: wireText(i.Problem),
					Locality: &pb.DeviceGroups_Locality{PciBusId: i.PCIBusID},
				})
			}
			reply.Groups = append(reply.Groups, group)
		}
		return out.Send(reply)
	})
}

func (s *deviceServer) Reserve(_ context.Context, r *pb.ReserveRequest) (*pb.ReserveReply, error) {
	env, nodes, err := s.plugin.Reserve(r.GetInstanceIds())
	reservation := &pb.ReserveReply_Reservation{Env: env}
	for _, d := range nodes {
		reservation.Devices = append(reservation.Devices, &pb.ReserveReply_Device{TaskPath: d.TaskPath, HostPath: d.HostPath, Permissions: d.Permissions})
	}
	return &pb.ReserveReply{Reservation: reservation}, err
}

func (s *deviceServer) Stats(r *pb.DeviceStatsRequest, out grpc.ServerStreamingServer[pb.DeviceStats]) error {
	return s.plugin.Stats(out.Context(), r.GetInterval().AsDuration(), func(usage []DeviceUsage) error {
		reply := &pb.DeviceStats{}
		groups := map[string]*pb.DeviceStats_Group{}
		for _, u := range usage {
			key := u.Type + "/" + u.Name
			if groups[key] == nil {
				groups[key] = &pb.DeviceStats_Group{Vendor: u.Vendor, Type: u.Type, Name: u.Name, Instances: map[string]*pb.DeviceStats_Instance{}}
				reply.Groups = append(reply.Groups, groups[key])
			}
			ofShare := func(m size.MiB, description string) *pb.DeviceStats_Value {
				return &pb.DeviceStats_Value{
					Numerator: wrapperspb.Int64(int64(m)), Denominator: wrapperspb.Int64(int64(u.Share)),
					Unit: "MiB", Description: description,
				}
			}
			used := ofShare(u.Used, "GPU memory in use, of the share")
			groups[key].Instances[u.Instance] = &pb.DeviceStats_Instance{
				Summary: used,
				Details: &pb.DeviceStats_Object{Values: map[string]*pb.DeviceStats_Value{
					"Memory": used, "Peak memory": ofShare(u.Peak, "Most GPU memory used so far, of the share"),
				}},
				Time: timestamppb.Now(),
			}
		}
		return out.Send(reply)
	})
}
