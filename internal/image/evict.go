package image

import (
	"maps"
	"slices"
)

// evict deletes the least recently used images that nobody holds, until the cache fits.
func (s *Store) evict() {
	s.mu.Lock()
	var retired []string
	for _, id := range s.surplus() {
		// An image that cannot be moved stays whole and is tried again next time.
		if dir, err := s.disk.retire(id); err == nil {
			delete(s.images, id)
			retired = append(retired, dir)
		}
	}
	s.mu.Unlock()
	for _, dir := range retired {
		_ = s.disk.erase(dir) // the next Open sweeps what is left
	}
}

// surplus lists the images to evict. The caller holds s.mu.
func (s *Store) surplus() []string {
	excess := -s.cacheSize
	for _, rec := range s.images {
		excess += rec.Bytes
	}
	if excess <= 0 || !s.recovered {
		return nil
	}
	idle := maps.Clone(s.images)
	for _, id := range s.held {
		delete(idle, id)
	}
	for _, p := range s.pulls {
		delete(idle, p.id)
	}
	ids := slices.SortedFunc(maps.Keys(idle), func(a, b string) int { return idle[a].used.Compare(idle[b].used) })
	for i, id := range ids {
		if excess -= idle[id].Bytes; excess <= 0 {
			return ids[:i+1]
		}
	}
	return ids
}
