package driver

import (
	"time"

	"github.com/gpushare/gpushare/internal/image"
	"github.com/gpushare/gpushare/internal/size"
)

// firstProgress is the gap before the second `Pulling image` event. Each gap is
// four times the last, as Nomad keeps only ten events.
const firstProgress = 15 * time.Second

// pull leaves the pulling phase. No share is booked meanwhile.
func (t *task) pull() {
	next, gap := time.Time{}, firstProgress
	img, err := t.node.images.Get(t.stopped, image.Request{
		Holder: t.key, Ref: t.Job.Image, TaskDir: t.Task.Dir(), ForcePull: t.Job.ForcePull,
		Username: t.Job.Auth.Username, Password: t.Job.Auth.Password,
		Progress: func(done, total size.MiB) {
			if now := time.Now(); now.After(next) {
				t.emit(pullingImage(t.Job.Image, done, total))
				next, gap = now.Add(gap), 4*gap
			}
		},
	})
	if err == nil {
		t.image = img
		_, err = t.argv()
	}
	switch {
	case t.stopped.Err() != nil:
		t.fail(stoppedUnstarted(0))
	case err != nil:
		t.fail(err.Error())
	default:
		t.ImageID, t.User, t.Job.Auth = img.ID, t.node.config.imageUser(img, t.Task, t.User), authBlock{}
		t.Arrived = time.Now()
		t.enter(waiting)
		t.enqueue()
	}
}
