package model

import "github.com/gpushare/gpushare/internal/size"

// CUDATotal is the card's size as CUDA reports it. With unified memory, that includes the host's reserve.
func (h Hardware) CUDATotal() size.MiB {
	if h.Unified {
		return h.Total
	}
	return h.Total - h.Reserve
}
