#include "state.h"

#include <sched.h>

// A process can be killed or frozen while it holds an engine's lock, or has work queued.
enum { LOCK_LAPSES = 200000000, WORK_LAPSES = 100 * TICK };

static int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

static bool has_work(const struct runner *r) { return r->done < r->queued; }

// Gives the next slice to the first runner with work after the current one. It returns false if there is none.
static bool hand_over(struct engine *e) {
	for (int i = 1; i <= MAX_RUNNERS; i++) {
		int next = (e->current + i) % MAX_RUNNERS;
		if (!has_work(&e->runners[next])) continue;
		e->switch_left = next == e->current ? 0 : SWITCH;
		e->slice_left = SLICE;
		e->current = next;
		return true;
	}
	e->slice_left = 0;
	return false;
}

// Runs the card up to its next change, but not past `until`.
static void step(struct engine *e, int64_t until) {
	bool idle = (e->slice_left <= 0 || !has_work(&e->runners[e->current])) && !hand_over(e);
	struct runner *r = &e->runners[e->current];
	int64_t time = until - e->at;
	if (!idle && e->switch_left > 0) {
		time = least(time, e->switch_left);
		e->switch_left -= time;
	} else if (!idle) {
		time = least(time, least(e->slice_left, r->queued - r->done));
		e->slice_left -= time;
		r->done += time;
		r->worked[e->at / SAMPLE % KEPT_SAMPLES] += time;
		r->worked_at = e->at;
	}
	e->at += time;
}

static void advance(struct engine *e) {
	int64_t end = wall_clock(), forgotten = end - (KEPT_SAMPLES + 1) * (int64_t)SAMPLE;
	for (struct runner *r = e->runners; r < e->runners + MAX_RUNNERS; r++)
		if (has_work(r) && now() - ((struct slot *)((char *)state + r->slot))->seen_alive > WORK_LAPSES) r->done = r->queued;
	while (e->at < end) {
		if (e->at < forgotten && !hand_over(e)) e->at = forgotten;
		int64_t next_sample = (e->at / SAMPLE + 1) * SAMPLE;
		step(e, least(end, next_sample));
		if (e->at != next_sample) continue;
		for (int i = 0; i < MAX_RUNNERS; i++) e->runners[i].worked[next_sample / SAMPLE % KEPT_SAMPLES] = 0;
	}
}

static void leave(struct engine **e) { (*e)->locked_at = 0; }

static struct engine *enter(int card) {
	struct engine *e = &state->engines[card];
	for (;; sched_yield()) {
		int64_t since = e->locked_at, at = now();
		if (at - since > LOCK_LAPSES && atomic_compare_exchange_strong(&e->locked_at, &since, at)) break;
	}
	advance(e);
	return e;
}

// Holds the card's engine, brought up to now, until the function returns.
#define ENGINE(e, card) __attribute__((cleanup(leave))) struct engine *e = enter(card)

static int64_t place_of(const struct slot *slot) { return (const char *)slot - (char *)state; }

static struct runner *runner_of(struct engine *e, const struct slot *slot) {
	for (struct runner *r = e->runners; r < e->runners + MAX_RUNNERS; r++)
		if (r->slot == place_of(slot)) return r;
	return NULL;
}

// Takes the runner that has been idle for longest.
static struct runner *new_runner(struct engine *e, const struct slot *slot) {
	struct runner *oldest = NULL;
	for (struct runner *r = e->runners; r < e->runners + MAX_RUNNERS; r++)
		if (!has_work(r) && (!oldest || r->worked_at < oldest->worked_at)) oldest = r;
	if (oldest) *oldest = (struct runner){.slot = place_of(slot), .queued = oldest->queued, .done = oldest->done};
	return oldest;
}

int64_t engine_queue(int card, const struct slot *slot, int64_t time) {
	ENGINE(e, card);
	struct runner *r = runner_of(e, slot) ?: new_runner(e, slot);
	return r ? (r->queued += time) : -1;
}

int64_t engine_done(int card, const struct slot *slot) {
	ENGINE(e, card);
	struct runner *r = runner_of(e, slot);
	return r ? r->done : INT64_MAX;
}

int64_t engine_worked(int card, const struct slot *slot, int64_t from, int64_t until) {
	ENGINE(e, card);
	struct runner *r = runner_of(e, slot);
	int64_t worked = 0, newest = e->at / SAMPLE;
	for (int64_t i = until / SAMPLE - 1; r && i >= from / SAMPLE && i > newest - KEPT_SAMPLES; i--) worked += r->worked[i % KEPT_SAMPLES];
	return worked;
}
