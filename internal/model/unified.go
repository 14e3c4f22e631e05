package model

import "github.com/gpushare/gpushare/internal/size"

// CUDATotal is the card's size as CUDA reports it. With unified memory, that includes the host's reserve.
func (h Hardware) CUDATotal() size.MiB {
	if h.Unified {
		return h.Total
	}
	return h.Total - h.Reserve
}

// TasksRAM is the part of a unified card's reserve that is for the RAM of tasks. The rest is the system's, used or not.
func TasksRAM(reserve size.MiB) size.MiB { return reserve - min(reserve/2, 4*size.GiB) }
