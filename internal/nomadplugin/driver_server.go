package nomadplugin

import (
	"context"
	"errors"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/emptypb"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/gpushare/gpushare/internal/nomadplugin/pb"
)

// driverServer translates between the wire and a Driver. It always fills in
// Exit, Status and Usage: the agent crashes on a reply without them.
type driverServer struct {
	pb.UnimplementedDriverServer
	driver Driver
}

func (s *driverServer) TaskConfigSchema(context.Context, *emptypb.Empty) (*pb.SchemaReply, error) {
	return &pb.SchemaReply{Spec: s.driver.TaskSchema().spec()}, nil
}

func (*driverServer) Capabilities(context.Context, *emptypb.Empty) (*pb.CapabilitiesReply, error) {
	return &pb.CapabilitiesReply{Capabilities: &pb.CapabilitiesReply_Capabilities{
		Signals:      true,
		Exec:         true,
		Filesystem:   pb.CapabilitiesReply_FILESYSTEM_IMAGE,
		NetworkModes: []pb.NetworkMode{pb.NetworkMode_NETWORK_HOST, pb.NetworkMode_NETWORK_GROUP, pb.NetworkMode_NETWORK_NONE},
	}}, nil
}

func (s *driverServer) Fingerprint(_ *emptypb.Empty, out grpc.ServerStreamingServer[pb.FingerprintReply]) error {
	return s.driver.Fingerprint(out.Context(), func(f Fingerprint) error {
		return out.Send(&pb.FingerprintReply{
			Attributes:  attributes(f.Attributes),
			Health:      pb.FingerprintReply_Health(f.Health),
			Description: wireText(f.Description),
		})
	})
}

func (s *driverServer) TaskEvents(_ *emptypb.Empty, out grpc.ServerStreamingServer[pb.TaskEvent]) error {
	return s.driver.Events(out.Context(), func(e Event) error {
		return out.Send(&pb.TaskEvent{
			TaskId: e.TaskID, AllocId: e.AllocID, TaskName: e.TaskName,
			Time: timestamppb.New(e.Time), Message: wireText(e.Message),
		})
	})
}

func (s *driverServer) StartTask(_ context.Context, r *pb.StartRequest) (*pb.StartReply, error) {
	err := s.driver.Start(taskFromWire(r.GetTask()), r.GetTask().GetMsgpack())
	if errors.As(err, &recoverable{}) {
		st, detailErr := status.New(codes.FailedPrecondition, err.Error()).WithDetails(&pb.RecoverableError{Recoverable: true})
		if detailErr == nil {
			return nil, st.Err()
		}
	}
	if err != nil {
		return nil, status.Error(codes.InvalidArgument, err.Error())
	}
	// The driver's own state is in state_dir. Nomad needs its Task echoed to recover it.
	return &pb.StartReply{Handle: &pb.Handle{Version: 1, Task: r.GetTask(), State: pb.TaskState_TASK_RUNNING}}, nil
}

func (s *driverServer) RecoverTask(_ context.Context, r *pb.RecoverRequest) (*emptypb.Empty, error) {
	return &emptypb.Empty{}, s.driver.Recover(r.GetHandle().GetTask().GetId())
}

func (s *driverServer) WaitTask(ctx context.Context, r *pb.TaskRequest) (*pb.WaitReply, error) {
	exit, err := s.driver.Wait(ctx, r.GetId())
	return &pb.WaitReply{Exit: exit.wire(), Message: wireText(exit.Message)}, err
}

func (s *driverServer) StopTask(ctx context.Context, r *pb.StopRequest) (*emptypb.Empty, error) {
	return &emptypb.Empty{}, s.driver.Stop(ctx, r.GetId(), r.GetSignal(), r.GetTimeout().AsDuration())
}

func (s *driverServer) DestroyTask(ctx context.Context, r *pb.DestroyRequest) (*emptypb.Empty, error) {
	return &emptypb.Empty{}, s.driver.Destroy(ctx, r.GetId(), r.GetForce())
}

func (s *driverServer) SignalTask(_ context.Context, r *pb.SignalRequest) (*emptypb.Empty, error) {
	return &emptypb.Empty{}, s.driver.Signal(r.GetId(), r.GetSignal())
}

func (s *driverServer) InspectTask(_ context.Context, r *pb.TaskRequest) (*pb.InspectReply, error) {
	task, err := s.driver.Inspect(r.GetId())
	state := pb.TaskState_TASK_EXITED
	if task.Ended.IsZero() {
		state = pb.TaskState_TASK_RUNNING
	}
	return &pb.InspectReply{Status: &pb.InspectReply_Status{
		Id: r.GetId(), Name: task.Name, State: state, Exit: task.Exit.wire(),
		Started: timestamppb.New(task.Started), Completed: timestamppb.New(task.Ended),
	}}, err
}

func (s *driverServer) TaskStats(r *pb.StatsRequest, out grpc.ServerStreamingServer[pb.StatsReply]) error {
	return s.driver.Stats(out.Context(), r.GetId(), r.GetInterval().AsDuration(), func(u Usage) error {
		return out.Send(&pb.StatsReply{Stats: &pb.StatsReply_Stats{Id: r.GetId(), Time: timestamppb.Now(), Total: u.wire()}})
	})
}

func (e Exit) wire() *pb.Exit {
	return &pb.Exit{Code: int32(e.Code), Signal: int32(e.Signal), OomKilled: e.OOMKilled}
}

func (u Usage) wire() *pb.StatsReply_Usage {
	return &pb.StatsReply_Usage{
		Cpu: &pb.StatsReply_CPU{
			System: u.System, User: u.User, Percent: u.System + u.User, TotalTicks: u.MHz,
			Measured: []pb.StatsReply_CPU_Field{
				pb.StatsReply_CPU_SYSTEM, pb.StatsReply_CPU_USER, pb.StatsReply_CPU_PERCENT, pb.StatsReply_CPU_TOTAL_TICKS,
			},
		},
		Memory: &pb.StatsReply_Memory{
			Rss: u.RSS, Cache: u.Cache, Usage: u.Total,
			Measured: []pb.StatsReply_Memory_Field{pb.StatsReply_Memory_RSS, pb.StatsReply_Memory_CACHE, pb.StatsReply_Memory_USAGE},
		},
	}
}
