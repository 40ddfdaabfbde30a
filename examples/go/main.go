// A chat in the terminal: sojourn-chat [HOST:PORT [SESSION]]
package main

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"strings"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/local"

	pb "example.com/sojourn-chat/gen/sojourn/v1"
	"example.com/sojourn-chat/session"
)

var askUser = &pb.ClientTool{
	Name:        "ask_user",
	Description: "Asks the user a question, and returns the answer.",
	ParametersJson: `{
		"type": "object",
		"properties": {"question": {"type": "string"}},
		"required": ["question"]
	}`,
}

func main() {
	args := []string{"127.0.0.1:50051", session.NewID()}
	copy(args, os.Args[1:])
	if err := run(args[0], args[1]); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

func run(address, sessionID string) error {
	loopbackOnly := grpc.WithTransportCredentials(local.NewCredentials())
	conn, err := grpc.Dial(address, append(session.DialOptions(), loopbackOnly)...)
	if err != nil {
		return err
	}
	defer conn.Close()

	term := &terminal{inputEnded: make(chan struct{})}
	term.note("session %s", sessionID)
	agent := &pb.AgentSpec{ClientTools: []*pb.ClientTool{askUser}}
	s := session.New(pb.NewSessionServiceClient(conn), sessionID, agent, handlers(term))

	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	ended := make(chan error, 2)
	go func() { ended <- s.Run(ctx) }()
	go func() { ended <- chat(ctx, s, term) }()
	return <-ended
}

func chat(ctx context.Context, s *session.Session, term *terminal) error {
	var turn uint32
	err := term.read(func(text string) error {
		// A steer redirects the active turn, and starts one if there is none.
		steer := &pb.SteerCommand{Input: &pb.Input{Text: text}}
		ack, err := s.Submit(ctx, &pb.Command{Kind: &pb.Command_Steer{Steer: steer}})
		turn = ack.GetTurn()
		return err
	})
	if err == nil && turn != 0 {
		_, err = s.Result(ctx, turn)
	}
	return err
}

func handlers(term *terminal) session.Handlers {
	return session.Handlers{
		Text: func(text string, startsOver bool) {
			if startsOver {
				term.note("the reply starts over")
			}
			term.write(text)
		},
		Event: func(event *pb.Event) {
			switch result := event.GetTurnFinished().GetResult(); {
			case event.GetAssistantMessage() != nil:
				term.endLine()
			case result.GetFailure() != nil:
				term.note("turn %d failed: %s", event.Turn, result.Failure.Message)
			case result != nil:
				term.note("turn %d ended", event.Turn)
			}
		},
		Review: func(ctx context.Context, wait *pb.Wait) (bool, error) {
			subject := wait.Reason
			if call := wait.GetReview().GetCall(); call != nil {
				subject = call.Name + " " + call.ArgumentsJson
			}
			answer, err := term.ask(ctx, "approve "+subject+"? y/n")
			return strings.EqualFold(strings.TrimSpace(answer), "y"), err
		},
		Tools: map[string]session.Tool{
			askUser.Name: func(ctx context.Context, argumentsJSON string) (string, error) {
				var arguments struct{ Question string }
				if err := json.Unmarshal([]byte(argumentsJSON), &arguments); err != nil {
					return "", err
				}
				return term.ask(ctx, arguments.Question)
			},
		},
	}
}
