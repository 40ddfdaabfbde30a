// A worker with one tool: sojourn-worker [HOST:PORT]
package main

import (
	"context"
	"encoding/json"
	"fmt"
	"log"
	"os"
	"os/signal"
	"syscall"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/local"

	pb "example.com/sojourn-chat/gen/sojourn/v1"
	"example.com/sojourn-chat/session"
)

var offer = &pb.WorkerOffer{
	Name:  "warehouse",
	Slots: 4,
	Tools: []*pb.ToolDefinition{{
		Name:        "pack",
		Description: "Has an order packed, and waits until it is.",
		ParametersJson: `{
			"type": "object",
			"properties": {"order": {"type": "integer"}},
			"required": ["order"]
		}`,
	}},
}

// pack stands for slow work. An order counts as packed once a file such as 7.packed exists.
func pack(ctx context.Context, call *pb.WorkerCall, progress func(string)) (string, error) {
	var arguments struct{ Order int }
	if err := json.Unmarshal([]byte(call.Call.ArgumentsJson), &arguments); err != nil {
		return "", err
	}
	order, from := arguments.Order, call.Context
	log.Printf("packing order %d for session %s, key %s", order, from.SessionId, from.IdempotencyKey)
	progress("Waiting for the packer")
	for {
		if _, err := os.Stat(fmt.Sprintf("%d.packed", order)); err == nil {
			log.Printf("packed order %d", order)
			return fmt.Sprintf("Order %d is packed.", order), nil
		}
		select {
		case <-ctx.Done():
			log.Printf("gave up on order %d", order)
			return "", ctx.Err()
		case <-time.After(100 * time.Millisecond):
		}
	}
}

func main() {
	args := []string{"127.0.0.1:50051"}
	copy(args, os.Args[1:])
	loopbackOnly := grpc.WithTransportCredentials(local.NewCredentials())
	conn, err := grpc.Dial(args[0], append(session.DialOptions(), loopbackOnly)...)
	if err != nil {
		log.Fatal(err)
	}
	defer conn.Close()

	signals := make(chan os.Signal, 1)
	signal.Notify(signals, os.Interrupt, syscall.SIGTERM)
	drain, beginDrain := context.WithCancel(context.Background())
	go func() {
		<-signals
		signal.Stop(signals) // A second signal then ends the process.
		beginDrain()
	}()
	worker := NewWorker(pb.NewSessionServiceClient(conn), offer, map[string]Tool{"pack": pack})
	if err := worker.Serve(drain); err != nil {
		log.Fatal(err)
	}
}
