package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"math/rand"
	"strings"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	pb "example.com/sojourn-chat/gen/sojourn/v1"
)

const (
	welcomeTimeout = 30 * time.Second
	// A frame above the server's limit would end every stream that it is sent on.
	maxResultBytes = 16 << 20
)

// A Tool runs a call. The model is shown its result or its error, and clients see its progress.
// Its context ends when nobody wants the result any more.
type Tool func(ctx context.Context, call *pb.WorkerCall, progress func(string)) (string, error)

// A Worker runs calls for any session. docs/workers.md explains its rules.
// Only the goroutine of Serve touches its fields, and tools reach that through the outbox.
type Worker struct {
	client pb.SessionServiceClient
	offer  *pb.WorkerOffer
	tools  map[string]Tool
	calls  map[string]*heldCall // by ticket, from a call's start until it is settled
	outbox chan *pb.WorkRequest
	born   time.Time
}

type heldCall struct {
	cancel context.CancelFunc
	result *pb.WorkRequest
}

// NewWorker takes one Tool for each definition in the offer.
func NewWorker(client pb.SessionServiceClient, offer *pb.WorkerOffer, tools map[string]Tool) *Worker {
	outbox := make(chan *pb.WorkRequest, offer.Slots)
	return &Worker{client, offer, tools, map[string]*heldCall{}, outbox, time.Now()}
}

// Serve outlasts any absence of the server. Once drain has ended it takes no more calls,
// and returns when every result is stored.
func (w *Worker) Serve(drain context.Context) error {
	for quiet := false; drain.Err() == nil || len(w.calls) > 0; {
		welcomed, err := w.converse(drain)
		if err == io.EOF && drain.Err() != nil {
			return nil
		}
		switch status.Code(err) {
		case codes.InvalidArgument, codes.NotFound, codes.PermissionDenied,
			codes.Unauthenticated, codes.Unimplemented:
			return err
		}
		if welcomed || !quiet {
			log.Printf("no server, so this waits: %v", err)
		}
		quiet = true
		time.Sleep(time.Duration(100+rand.Intn(400)) * time.Millisecond)
	}
	return nil
}

// converse holds one stream, and returns what ended it.
func (w *Worker) converse(drain context.Context) (welcomed bool, err error) {
	ctx, hangUp := context.WithCancel(context.Background())
	defer hangUp()
	silence := time.AfterFunc(welcomeTimeout, hangUp)
	defer silence.Stop()
	stream, err := w.client.Work(ctx)
	if err != nil {
		return false, err
	}
	// A failed send only says that the stream has ended. The next receive says why.
	send := func(frame *pb.WorkRequest) { _ = stream.Send(frame) }

	w.offer.Tickets = nil
	for ticket := range w.calls {
		w.offer.Tickets = append(w.offer.Tickets, ticket)
	}
	renewed := time.Since(w.born)
	send(&pb.WorkRequest{Kind: &pb.WorkRequest_Offer{Offer: w.offer}})
	first, err := stream.Recv()
	if err != nil {
		return false, err
	}
	welcome := first.GetWelcome()
	lease := welcome.Lease.AsDuration()
	w.offer.ResumeKey = welcome.ResumeKey
	log.Printf("serving %s as the worker %s", w.offer.Name, welcome.WorkerId)
	// After so long a silence, half a lease is left in which to connect again and keep the calls.
	silence.Reset(lease / 2)
	for _, call := range w.calls {
		if call.result != nil {
			send(call.result)
		}
	}

	frames, ended := receive(ctx, stream)
	beats := time.NewTicker(welcome.HeartbeatInterval.AsDuration())
	defer beats.Stop()
	for draining := drain.Done(); ; {
		select {
		case err := <-ended:
			return true, err
		case <-draining:
			draining = nil
			send(&pb.WorkRequest{Kind: &pb.WorkRequest_Drain{Drain: &pb.Drain{}}})
			log.Print("letting the running calls finish")
		case <-beats.C:
			beat := &pb.Heartbeat{Time: uint64(time.Since(w.born))}
			send(&pb.WorkRequest{Kind: &pb.WorkRequest_Heartbeat{Heartbeat: beat}})
		case frame := <-w.outbox:
			if call := w.calls[frame.GetResult().GetTicket()]; call != nil {
				call.result = frame
			}
			send(frame)
		case frame := <-frames:
			switch kind := frame.Kind.(type) {
			case *pb.WorkResponse_Heartbeat:
				renewed = time.Duration(kind.Heartbeat.Time)
				silence.Reset(lease / 2)
			case *pb.WorkResponse_Call:
				// If this process was frozen or cut off, the call may be another's by now.
				if time.Since(w.born) >= renewed+lease {
					return true, errors.New("the lease may have run out")
				}
				w.begin(kind.Call)
			case *pb.WorkResponse_Cancel:
				if call := w.calls[kind.Cancel]; call != nil {
					call.cancel()
				}
			case *pb.WorkResponse_Settled:
				delete(w.calls, kind.Settled)
			}
		}
	}
}

func receive(ctx context.Context, stream pb.SessionService_WorkClient) (<-chan *pb.WorkResponse, <-chan error) {
	frames, ended := make(chan *pb.WorkResponse), make(chan error, 1)
	go func() {
		for {
			frame, err := stream.Recv()
			if err != nil {
				ended <- err
				return
			}
			select {
			case frames <- frame:
			case <-ctx.Done():
			}
		}
	}()
	return frames, ended
}

// begin needs no limit of its own, since the server gives no more calls than there are slots.
func (w *Worker) begin(call *pb.WorkerCall) {
	if w.calls[call.Ticket] != nil {
		return
	}
	ctx, cancel := context.WithCancel(context.Background())
	w.calls[call.Ticket] = &heldCall{cancel: cancel}
	go func() {
		defer cancel()
		content, err := w.run(ctx, call)
		if err != nil {
			content = err.Error()
		}
		result := &pb.WorkerResult{Ticket: call.Ticket, Content: valid(content), IsError: err != nil}
		// A server that has restarted needs the secrets back, to hide them in the result.
		result.Secrets = call.Context.GetSecrets()
		w.outbox <- &pb.WorkRequest{Kind: &pb.WorkRequest_Result{Result: result}}
	}()
}

func (w *Worker) run(ctx context.Context, call *pb.WorkerCall) (content string, err error) {
	defer func() {
		if cause := recover(); cause != nil {
			err = fmt.Errorf("the tool panicked: %v", cause)
		}
	}()
	content, err = w.tools[call.Call.Name](ctx, call, func(message string) {
		told := &pb.WorkerProgress{Ticket: call.Ticket, Progress: &pb.ToolProgress{Message: valid(message)}}
		select {
		case w.outbox <- &pb.WorkRequest{Kind: &pb.WorkRequest_Progress{Progress: told}}:
		default: // Progress is not worth waiting for a server.
		}
	})
	if len(content) > maxResultBytes {
		return "", errors.New("the tool ran, but its result is over 16 MiB")
	}
	return content, err
}

// valid mends text that protobuf would refuse to send.
func valid(text string) string { return strings.ToValidUTF8(text, "\uFFFD") }
