package main

import (
	"bufio"
	"context"
	"fmt"
	"os"
	"strings"
	"sync"
	"unicode"
)

const maxLineBytes = 16 << 20

// In a terminal, a typed line answers the oldest open question, or else is a message.
type terminal struct {
	mu         sync.Mutex
	midLine    bool
	questions  []question
	inputEnded chan struct{}
}

type question struct {
	withdrawn func() error
	answer    chan string
}

// write shows text, without the control characters by which a model could command the terminal.
func (t *terminal) write(text string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	fmt.Print(strings.Map(func(r rune) rune {
		if unicode.IsControl(r) && r != '\n' && r != '\t' {
			return -1
		}
		return r
	}, text))
	if text != "" {
		t.midLine = !strings.HasSuffix(text, "\n")
	}
}

func (t *terminal) endLine() {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.midLine {
		fmt.Println()
		t.midLine = false
	}
}

func (t *terminal) note(format string, args ...any) {
	t.endLine()
	t.write("[" + fmt.Sprintf(format, args...) + "]\n")
}

// ask gives an empty answer once the input has ended.
func (t *terminal) ask(ctx context.Context, text string) (string, error) {
	answer := make(chan string, 1)
	t.mu.Lock()
	t.questions = append(t.questions, question{ctx.Err, answer})
	t.mu.Unlock()
	t.note("%s", text)
	select {
	case line := <-answer:
		return line, nil
	case <-ctx.Done():
		return "", ctx.Err()
	case <-t.inputEnded:
		if len(answer) > 0 { // it was the last line
			return <-answer, nil
		}
		return "", nil
	}
}

// read passes on each message, until the input ends.
func (t *terminal) read(onMessage func(string) error) error {
	defer close(t.inputEnded)
	lines := bufio.NewScanner(os.Stdin)
	lines.Buffer(nil, maxLineBytes)
	for lines.Scan() {
		line := strings.ToValidUTF8(lines.Text(), "\uFFFD")
		if t.answerOldest(line) || strings.TrimSpace(line) == "" {
			continue
		}
		if err := onMessage(line); err != nil {
			return err
		}
	}
	return lines.Err()
}

func (t *terminal) answerOldest(line string) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	for len(t.questions) > 0 {
		oldest := t.questions[0]
		t.questions = t.questions[1:]
		if oldest.withdrawn() == nil {
			oldest.answer <- line
			return true
		}
	}
	return false
}
