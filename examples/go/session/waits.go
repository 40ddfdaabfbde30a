package session

import (
	"context"
	"errors"
	"strings"

	pb "example.com/sojourn-chat/gen/sojourn/v1"
)

// waits answers each open review and client tool call, in a goroutine of its own.
type waits struct {
	ctx       context.Context
	session   *Session
	fail      func(error)
	answering map[string]context.CancelFunc
}

func newWaits(ctx context.Context, session *Session, fail func(error)) *waits {
	return &waits{ctx, session, fail, map[string]context.CancelFunc{}}
}

func (w *waits) takeUp(wait *pb.Wait) {
	ctx, cancel := context.WithCancel(w.ctx)
	w.answering[wait.Id] = cancel
	go func() {
		if err := w.session.answer(ctx, wait); err != nil && ctx.Err() == nil && !tooLate(err) {
			w.fail(err)
		}
	}()
}

func (w *waits) ended(id string) {
	if cancel := w.answering[id]; cancel != nil {
		cancel()
		delete(w.answering, id)
	}
}

func tooLate(err error) bool {
	var refusal Refusal
	return errors.As(err, &refusal) &&
		(refusal.Reason == "ALREADY_CLAIMED" || refusal.Reason == "WAIT_NOT_PENDING")
}

func (s *Session) answer(ctx context.Context, wait *pb.Wait) error {
	switch kind := wait.Kind.(type) {
	case *pb.Wait_Review:
		return s.review(ctx, wait)
	case *pb.Wait_ClientTool:
		return s.runTool(ctx, wait.Id, kind.ClientTool.Call)
	}
	return nil // an outage, for one, ends by itself
}

func (s *Session) review(ctx context.Context, wait *pb.Wait) error {
	approved, err := s.handlers.Review(ctx, wait)
	if err != nil {
		return err
	}
	review := &pb.ReviewCommand{WaitId: wait.Id, Decision: pb.Decision_DECISION_DENY}
	if approved {
		review.Decision = pb.Decision_DECISION_APPROVE
	}
	_, err = s.Submit(ctx, &pb.Command{Kind: &pb.Command_Review{Review: review}})
	return err
}

func (s *Session) runTool(ctx context.Context, waitID string, call *pb.ToolCall) error {
	tool := s.handlers.Tools[call.Name]
	if tool == nil {
		return nil // another client may have it
	}
	// The server grants one claim, so a call runs once however many clients see it.
	claim := &pb.Command_ClaimTool{ClaimTool: &pb.ClaimToolCommand{WaitId: waitID}}
	if _, err := s.Submit(ctx, &pb.Command{Kind: claim}); err != nil {
		return err
	}
	content, err := tool(ctx, call.ArgumentsJson)
	if err != nil {
		content = err.Error()
	}
	// Protobuf refuses a string that is not UTF-8.
	content = strings.ToValidUTF8(content, "\uFFFD")
	result := &pb.ToolResultCommand{WaitId: waitID, Content: content, IsError: err != nil}
	_, err = s.Submit(ctx, &pb.Command{Kind: &pb.Command_ToolResult{ToolResult: result}})
	return err
}
