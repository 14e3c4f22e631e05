package image

import (
	"bufio"
	"compress/bzip2"
	"context"
	"errors"
	"io"
	"strings"

	"github.com/klauspost/compress/gzip"
	"github.com/klauspost/compress/zstd"
	"github.com/ulikunitz/xz"
)

const (
	// compressions are what decompress reads, for messages.
	compressions = "gzip, zstd, xz or bzip2"
	// maxWindow bounds a decoder's memory, at the zstd program's own default. `xz -9` needs half.
	maxWindow = 128 << 20
)

// decompress goes by content, because media types and file names are often
// wrong. go-archive's own would run the host's xz or unpigz as root.
func decompress(r io.Reader) (io.ReadCloser, error) {
	buffered := bufio.NewReaderSize(r, 64<<10)
	start, err := buffered.Peek(10)
	if err != nil && !errors.Is(err, io.EOF) {
		return nil, err
	}
	plain, err := decoder(string(start), buffered)
	if err != nil {
		return nil, decodeError{err}
	}
	if plain == nil {
		return io.NopCloser(buffered), nil
	}
	return marking{plain, func(err error) error { return decodeError{err} }}, nil
}

// decoder returns nil for a stream that does not start as a compressed one does.
func decoder(start string, r io.Reader) (io.ReadCloser, error) {
	switch {
	case strings.HasPrefix(start, "\x1f\x8b\x08"):
		return gzip.NewReader(r)
	// pzstd starts with a frame that decoders skip.
	case strings.HasPrefix(start, "\x28\xb5\x2f\xfd"), strings.HasPrefix(start, "\x50\x2a\x4d\x18"):
		plain, err := zstd.NewReader(r, zstd.WithDecoderConcurrency(1), zstd.WithDecoderMaxWindow(maxWindow))
		if err != nil {
			return nil, err
		}
		return plain.IOReadCloser(), nil
	case strings.HasPrefix(start, "\xfd7zXZ\x00"):
		plain, err := xz.ReaderConfig{DictCap: maxWindow}.NewReader(r)
		return io.NopCloser(plain), err
	// A plain tar starts with a file's name, so three letters are not proof enough.
	case strings.HasPrefix(start, "BZh") && strings.HasSuffix(start, "1AY&SY"):
		return io.NopCloser(bzip2.NewReader(r)), nil
	}
	return nil, nil
}

// decodeError blames a decoder's error on the image.
type decodeError struct{ cause error }

func (e decodeError) Error() string {
	return damaged("it cannot be decompressed: %v", e.cause).Error()
}

// marking passes each error of a read through mark, so that the error's origin can be told later.
type marking struct {
	io.ReadCloser
	mark func(error) error
}

func (m marking) Read(p []byte) (int, error) {
	n, err := m.ReadCloser.Read(p)
	if err != nil && !errors.Is(err, io.EOF) {
		err = m.mark(err)
	}
	return n, err
}

type cancellable struct {
	ctx  context.Context
	from io.Reader
}

func (c cancellable) Read(p []byte) (int, error) {
	if err := c.ctx.Err(); err != nil {
		return 0, err
	}
	return c.from.Read(p)
}

// bounded adds what it reads to count, and fails once that passes the size limit.
type bounded struct {
	from   io.Reader
	count  *int64
	limits limits
}

func (b bounded) Read(p []byte) (int, error) {
	n, err := b.from.Read(p)
	if *b.count += int64(n); *b.count > b.limits.size.Bytes() {
		return 0, b.limits.tooLarge()
	}
	return n, err
}
