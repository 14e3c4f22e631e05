package image

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"io"

	"github.com/klauspost/compress/gzip"
	"github.com/klauspost/compress/zstd"
)

// maxZstdWindow bounds the decoder's memory, at the zstd program's own default.
const maxZstdWindow = 128 << 20

// decompress goes by content, because media types are often wrong. go-archive's
// own would run the host's xz or unpigz as root.
func decompress(r io.Reader) (io.ReadCloser, error) {
	buffered := bufio.NewReaderSize(r, 64<<10)
	magic, err := buffered.Peek(4)
	if err != nil && !errors.Is(err, io.EOF) {
		return nil, err
	}
	switch {
	case bytes.HasPrefix(magic, []byte("\x1f\x8b\x08")):
		plain, err := gzip.NewReader(buffered)
		if err != nil {
			return nil, damaged("%v", err)
		}
		return decoded{plain}, nil
	case bytes.Equal(magic, []byte("\x28\xb5\x2f\xfd")):
		plain, err := zstd.NewReader(buffered, zstd.WithDecoderConcurrency(1), zstd.WithDecoderMaxWindow(maxZstdWindow))
		if err != nil {
			return nil, err
		}
		return decoded{plain.IOReadCloser()}, nil
	}
	return io.NopCloser(buffered), nil
}

// decoded blames a decoder's errors on the image.
type decoded struct{ io.ReadCloser }

func (d decoded) Read(p []byte) (int, error) {
	n, err := d.ReadCloser.Read(p)
	if err != nil && !errors.Is(err, io.EOF) {
		err = damaged("it cannot be decompressed: %v", err)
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
