package report

import (
	"bytes"
	"image"
	"image/color"
	"image/draw"
	"image/png"
	"slices"

	"golang.org/x/image/font/gofont/gobold"
	"golang.org/x/image/font/gofont/goregular"
)

// ink is one of the chart's colours. The palette holds each in shades from
// white to full, which is enough to smooth text on white.
type ink uint8

const (
	black ink = iota
	grey
	silver
	faint
	blue
	red
	amber
	green
	lilac
	inks

	shades     = 16
	hatchPitch = 6
)

func palette() color.Palette {
	full := [inks]int{0x1f2328, 0x59636e, 0xb4bcc6, 0xe9ecef, 0x2b76d2, 0xc4231c, 0xa86400, 0x1a7f4b, 0xe2d9f5}
	var p color.Palette
	for _, rgb := range full {
		for shade := range shades {
			mix := func(shift int) uint8 { return uint8(255 - (255-(rgb>>shift)&255)*shade/(shades-1)) }
			p = append(p, color.RGBA{mix(16), mix(8), mix(0), 255})
		}
	}
	return p
}

// canvas draws rectangles and text at one byte a pixel, which makes the PNG
// cheap to encode. The zero value is ready, and keeps its buffers between charts.
type canvas struct {
	img               image.Paletted
	body, bold, title *face
	encoder           png.EncoderBuffer
}

func (c *canvas) reset(width, height int) (err error) {
	if c.title == nil {
		c.img.Palette = palette()
		if c.body, err = newFace(goregular.TTF, 14); err != nil {
			return err
		}
		if c.bold, err = newFace(gobold.TTF, 14); err != nil {
			return err
		}
		if c.title, err = newFace(gobold.TTF, 19); err != nil {
			return err
		}
	}
	c.img.Rect, c.img.Stride = image.Rect(0, 0, width, height), width
	c.img.Pix = slices.Grow(c.img.Pix[:0], width*height)[:width*height]
	clear(c.img.Pix)
	return nil
}

func (c *canvas) fill(x0, y0, x1, y1 int, k ink) {
	r := image.Rectangle{image.Pt(x0, y0), image.Pt(x1, y1)}.Intersect(c.img.Rect)
	row := bytes.Repeat([]byte{uint8(k)*shades + shades - 1}, r.Dx())
	for y := r.Min.Y; y < r.Max.Y; y++ {
		copy(c.img.Pix[c.img.PixOffset(r.Min.X, y):], row)
	}
}

// hatch shades a rectangle in a way that cannot be taken for an amount.
func (c *canvas) hatch(x0, y0, x1, y1 int) {
	for x := x0; x < x1; x++ {
		for y := y0; y < y1; y++ {
			if (x+y)%hatchPitch == 0 {
				c.img.SetColorIndex(x, y, uint8(silver)*shades+shades-1)
			}
		}
	}
}

// erase makes a rectangle white.
func (c *canvas) erase(x0, y0, x1, y1 int) {
	draw.Draw(&c.img, image.Rect(x0, y0, x1, y1), image.White, image.Point{}, draw.Src)
}

// text draws s on the baseline y, and returns the x at which it ends.
func (c *canvas) text(x, y int, f *face, k ink, s string) int {
	for _, r := range s {
		g := f.glyph(r)
		for gy := g.mask.Rect.Min.Y; gy < g.mask.Rect.Max.Y; gy++ {
			for gx := g.mask.Rect.Min.X; gx < g.mask.Rect.Max.X; gx++ {
				if shade := g.mask.AlphaAt(gx, gy).A / (256 / shades); shade > 0 {
					c.img.SetColorIndex(x+gx, y+gy, uint8(k)*shades+shade)
				}
			}
		}
		x += g.advance
	}
	return x
}

// encode returns the PNG of the canvas's first rows.
func (c *canvas) encode(height int) ([]byte, error) {
	var out bytes.Buffer
	encoder := png.Encoder{CompressionLevel: png.BestSpeed, BufferPool: c}
	err := encoder.Encode(&out, c.img.SubImage(image.Rect(0, 0, c.img.Stride, height)))
	return out.Bytes(), err
}

// Get and Put let the encoder reuse its compressor, which is over 1 MiB.
func (c *canvas) Get() *png.EncoderBuffer { return &c.encoder }
func (*canvas) Put(*png.EncoderBuffer)    {}
