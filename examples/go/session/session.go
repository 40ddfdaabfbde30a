// Package session is a Sojourn session that outlives its connections.
// docs/clients.md explains its rules.
package session

import (
	"context"
	"crypto/rand"
	"encoding/hex"
	mathrand "math/rand"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/keepalive"

	pb "example.com/sojourn-chat/gen/sojourn/v1"
)

// DialOptions make pings find a dead connection under a silent stream,
// and have a server that is back found soon.
func DialOptions() []grpc.DialOption {
	pace := backoff.DefaultConfig
	pace.BaseDelay, pace.MaxDelay = 100*time.Millisecond, time.Second
	pings := keepalive.ClientParameters{Time: 20 * time.Second, Timeout: 10 * time.Second}
	return []grpc.DialOption{
		grpc.WithKeepaliveParams(pings),
		grpc.WithConnectParams(grpc.ConnectParams{Backoff: pace, MinConnectTimeout: 5 * time.Second}),
	}
}

// A Tool runs a call. The model is shown its result or its error.
type Tool func(ctx context.Context, argumentsJSON string) (string, error)

// Handlers are what a session calls. Text and Event must not block. Review and the tools get
// goroutines of their own, and a context that ends when an answer is no longer wanted.
type Handlers struct {
	// Text gets more of the reply. With startsOver, it replaces what this reply has shown so far.
	Text func(text string, startsOver bool)
	// Event gets every event of the journal, from the first: once, whole and in order.
	Event func(*pb.Event)
	// Review says whether to approve.
	Review func(context.Context, *pb.Wait) (bool, error)
	// Tools are the client tools that this process runs.
	Tools map[string]Tool
}

// A Refusal is the server's answer to a command that changed nothing.
type Refusal struct{ *pb.Failure }

func (r Refusal) Error() string { return r.Reason + ": " + r.Message }

// A Session is safe for concurrent use. Submit and Result make progress only while Run runs.
type Session struct {
	client   pb.SessionServiceClient
	id       string
	agent    *pb.AgentSpec
	handlers Handlers
	line     chan struct{} // held by the command that is under way

	mu      sync.Mutex
	stream  pb.SessionService_ConverseClient
	unacked *pb.Command
	acked   chan *pb.Ack
	endings map[uint32]*ending
}

type ending struct {
	done   chan struct{}
	result *pb.TurnResult
}

// New sends nothing. If there is no session with this id, Run creates it from agent.
func New(client pb.SessionServiceClient, id string, agent *pb.AgentSpec, h Handlers) *Session {
	return &Session{
		client:   client,
		id:       id,
		agent:    agent,
		handlers: h,
		line:     make(chan struct{}, 1),
		endings:  map[uint32]*ending{},
	}
}

// NewID returns an id for a session or a command.
func NewID() string {
	var id [16]byte
	if _, err := rand.Read(id[:]); err != nil {
		panic(err)
	}
	return hex.EncodeToString(id[:])
}

// Submit gives the command an id if it has none, and returns once it is on disk.
// Commands go one at a time, so retries keep order.
func (s *Session) Submit(ctx context.Context, command *pb.Command) (*pb.Ack, error) {
	select {
	case s.line <- struct{}{}:
		defer func() { <-s.line }()
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	if command.Id == "" {
		command.Id = NewID()
	}
	for {
		ack, err := s.exchange(ctx, command)
		failure := ack.GetFailure()
		if failure == nil {
			return ack, err
		}
		if codes.Code(failure.Code) != codes.Unavailable && failure.RetryDelay == nil {
			return nil, Refusal{failure}
		}
		if err := pause(ctx, failure.RetryDelay.AsDuration()); err != nil {
			return nil, err
		}
	}
}

// Result waits for a turn to end.
func (s *Session) Result(ctx context.Context, turn uint32) (*pb.TurnResult, error) {
	end := s.ending(turn)
	select {
	case <-end.done:
		return end.result, nil
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

func (s *Session) exchange(ctx context.Context, command *pb.Command) (*pb.Ack, error) {
	acked := make(chan *pb.Ack, 1)
	s.mu.Lock()
	s.unacked, s.acked = command, acked
	s.sendUnacked()
	s.mu.Unlock()
	select {
	case ack := <-acked:
		return ack, nil
	case <-ctx.Done():
		s.settle(&pb.Ack{CommandId: command.Id}) // so that it is not sent again
		return nil, ctx.Err()
	}
}

// adopt moves commands to a new stream, beginning with the one that has no ack.
func (s *Session) adopt(stream pb.SessionService_ConverseClient) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.stream = stream
	s.sendUnacked()
}

func (s *Session) sendUnacked() {
	if s.stream != nil && s.unacked != nil {
		// Where Send fails, Recv gives the cause.
		_ = s.stream.Send(&pb.ConverseRequest{Kind: &pb.ConverseRequest_Command{Command: s.unacked}})
	}
}

func (s *Session) settle(ack *pb.Ack) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.unacked != nil && s.unacked.Id == ack.CommandId {
		s.unacked = nil
		s.acked <- ack
	}
}

func (s *Session) ending(turn uint32) *ending {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.endings[turn] == nil {
		s.endings[turn] = &ending{done: make(chan struct{})}
	}
	return s.endings[turn]
}

// pause waits between attempts. Chance keeps a crowd of clients from coming back as one.
func pause(ctx context.Context, atLeast time.Duration) error {
	select {
	case <-time.After(atLeast + time.Duration(100+mathrand.Intn(400))*time.Millisecond):
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}
