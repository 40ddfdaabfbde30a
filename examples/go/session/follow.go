package session

import (
	"context"
	"io"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	pb "example.com/sojourn-chat/gen/sojourn/v1"
)

// A follower is the reading side of a session. Only Run's goroutine touches it.
type follower struct {
	*Session
	cursor       uint64
	replayEnd    uint64 // 0 until the first attach
	openAtAttach map[string]bool
	preview      strings.Builder
	waits        *waits
}

// Run follows the session until ctx ends or an error that no retry would mend. Once it has
// attached, it waits out any outage. Its end stops no turn. Call it once.
func (s *Session) Run(ctx context.Context) error {
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	failed := make(chan error, 1)
	fail := func(err error) {
		select {
		case failed <- err:
		default: // the first error is the cause
		}
	}
	f := &follower{Session: s, waits: newWaits(ctx, s, func(err error) { fail(err); stop() })}
	for {
		err := f.follow(ctx)
		passing := status.Code(err) == codes.Unavailable || status.Code(err) == codes.Canceled
		if f.replayEnd == 0 || !passing || pause(ctx, 0) != nil {
			fail(err)
			return <-failed
		}
	}
}

func (f *follower) follow(ctx context.Context) error {
	ctx, hangUp := context.WithCancel(ctx)
	defer hangUp()
	stream, err := f.client.Converse(ctx)
	if err != nil {
		return err
	}
	attach := &pb.Attach{SessionId: f.id, AfterSeq: proto.Uint64(f.cursor)}
	if f.replayEnd == 0 {
		attach.Agent = f.agent
	}
	// Where Send fails, Recv gives the cause.
	_ = stream.Send(&pb.ConverseRequest{Kind: &pb.ConverseRequest_Attach{Attach: attach}})
	f.adopt(stream)
	for {
		response, err := stream.Recv()
		if err != nil {
			return err
		}
		for _, update := range response.Updates {
			if err := f.take(ctx, update); err != nil {
				return err
			}
		}
	}
}

func (f *follower) take(ctx context.Context, update *pb.Update) error {
	switch kind := update.Kind.(type) {
	case *pb.Update_Attached:
		f.replayEnd, f.openAtAttach = kind.Attached.LastSeq, map[string]bool{}
		for _, wait := range kind.Attached.Waits {
			f.openAtAttach[wait.Id] = true
		}
	case *pb.Update_Ack:
		f.settle(kind.Ack)
	case *pb.Update_Delta:
		if kind.Delta.Restart {
			f.replacePreview(kind.Delta.Text)
		} else {
			f.extendPreview(kind.Delta.Text, false)
		}
	case *pb.Update_Event:
		if err := f.makeWhole(ctx, kind.Event); err != nil {
			return err
		}
		f.apply(kind.Event)
		f.cursor = kind.Event.Seq
	}
	return nil
}

func (f *follower) apply(event *pb.Event) {
	switch kind := event.Kind.(type) {
	case *pb.Event_AssistantMessage:
		f.replacePreview(kind.AssistantMessage.Text) // a replayed reply comes with no deltas
		f.preview.Reset()
	case *pb.Event_WaitStarted:
		if wait := kind.WaitStarted.Wait; event.Seq > f.replayEnd || f.openAtAttach[wait.Id] {
			f.waits.takeUp(wait)
		}
	case *pb.Event_WaitEnded:
		f.waits.ended(kind.WaitEnded.WaitId)
	case *pb.Event_SessionFaulted:
		if kind.SessionFaulted.Dropped { // every open wait ends here, with no event of its own
			for id := range f.waits.answering {
				f.waits.ended(id)
			}
		}
	case *pb.Event_TurnFinished:
		f.preview.Reset()
		end := f.ending(event.Turn)
		end.result = kind.TurnFinished.Result
		defer close(end.done) // after the handler has seen the event
	}
	f.handlers.Event(event)
}

func (f *follower) extendPreview(text string, startsOver bool) {
	if startsOver {
		f.preview.Reset()
	}
	f.preview.WriteString(text)
	if text != "" || startsOver {
		f.handlers.Text(text, startsOver)
	}
}

// After a reconnection the new text often begins with the old, which is not shown twice.
func (f *follower) replacePreview(text string) {
	shown := f.preview.String()
	f.extendPreview(strings.TrimPrefix(text, shown), !strings.HasPrefix(text, shown))
}

// An event over 1 MiB arrives cut, and nobody should run or approve a call that was cut.
func (f *follower) makeWhole(ctx context.Context, event *pb.Event) error {
	if event.WholeBlobId == "" {
		return nil
	}
	pieces, err := f.client.ReadBlob(ctx, &pb.ReadBlobRequest{SessionId: f.id, BlobId: event.WholeBlobId})
	if err != nil {
		return err
	}
	var encoded []byte
	for {
		piece, err := pieces.Recv()
		if err == io.EOF {
			return proto.Unmarshal(encoded, event)
		}
		if err != nil {
			return err
		}
		encoded = append(encoded, piece.Data...)
	}
}
