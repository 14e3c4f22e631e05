#include "tally.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/futex.h>
#include <poll.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <unistd.h>

#include "front.h"

#define LOAD(field) __atomic_load_n(&(field), __ATOMIC_SEQ_CST)
#define STORE(field, value) __atomic_store_n(&(field), value, __ATOMIC_SEQ_CST)
#define ADD(field, amount) __atomic_add_fetch(&(field), amount, __ATOMIC_SEQ_CST)
#define SWAP(field, from, to) __sync_bool_compare_and_swap(&(field), from, to)

#define LARGEST (INT64_C(1) << 48)
#define LONGEST_LINGER (1500 * MILLISECOND)
// The watchdog reads a card at least once a second.
#define READING_WITHIN (2000 * MILLISECOND)
// Many processes that start at once make their contexts one after another.
#define CONTEXT_WITHIN (10000 * MILLISECOND)
#define RACE_PAUSE 100000
#define RETRY_EVERY (20 * MILLISECOND)

enum { LOAN_TIMEOUT_MS = 3000, MOST_LOANS = 64, MOST_RACES = 100 };

static const struct terms *terms;
static struct tally *tally;

static struct process {
	pthread_mutex_t lock;
	// file is never closed, as closing any descriptor of a file drops the process's locks on it.
	int file;
	int slot;
	uint64_t ticket; // 0 until the process has a slot
	struct refusal *refusal;
	uint64_t refused_ticket; // the ticket that it had then
	int64_t doubted_at; // when a wait for a reading last ended
} *self;

static int64_t within(int64_t value, int64_t most) { return value < 0 ? 0 : least(value, most); }

static int open_shared(const char *name, int flags) {
	char path[256];
	snprintf(path, sizeof path, "%s/%s", shared_path, name);
	return open(path, flags | O_CLOEXEC);
}

// Returns the process's descriptor of the tally, or 0. A forked child opens its own.
static int tally_file(void) {
	if (LOAD(self->file)) return self->file;
	pthread_mutex_lock(&self->lock);
	int file = self->file ?: open_shared("tally", O_RDWR);
	// A program that has closed its standard streams must not find the tally in their place.
	if (file >= 0 && file < 3) {
		int moved = fcntl(file, F_DUPFD_CLOEXEC, 3);
		close(file);
		file = moved;
	}
	if (file >= 0) STORE(self->file, file);
	pthread_mutex_unlock(&self->lock);
	return self->file;
}

bool tally_open(void) {
	if (!(self = wiped_on_fork(sizeof *self)) || !tally_file() || lseek(self->file, 0, SEEK_END) < (off_t)sizeof *tally) return false;
	int file = open_shared("terms", O_RDONLY);
	if (file < 0) return false;
	void *decided = mmap(NULL, sizeof *terms, PROT_READ, MAP_SHARED, file, 0);
	void *counted = mmap(NULL, sizeof *tally, PROT_READ | PROT_WRITE, MAP_SHARED, self->file, 0);
	close(file);
	if (decided == MAP_FAILED || counted == MAP_FAILED) return false;
	terms = decided;
	tally = counted;
	return true;
}

int tally_card(const uint8_t uuid[16]) {
	for (int card = 0; terms && card < terms->cards; card++)
		if (memcmp(uuid, terms->card[card].uuid, 16) == 0) return card;
	return NO_CARD;
}

int64_t tally_size(uint64_t bytes, int64_t step) { return bytes > LARGEST ? LARGEST : ((int64_t)bytes + step - 1) / step * step; }

// Slots.

static int slots(void) { return within(LOAD(tally->slots), MAX_SLOTS); }

static struct flock lock_of(int slot) { return (struct flock){.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = slot, .l_len = 1}; }

// Returns true if the slot is free. An ended process's slot counts on for as long as its memory can linger on the card.
static bool vacate(int file, int slot) {
	uint64_t ticket = LOAD(tally->ticket[slot]);
	struct flock lock = lock_of(slot);
	// Unlike F_GETLK, this also sees the caller's own locks.
	if (fcntl(file, F_OFD_GETLK, &lock) != 0 || lock.l_type != F_UNLCK) return false;
	if (!ticket) return true;
	int64_t at = now();
	// Another process may have taken the slot since the lock was asked about.
	if (SWAP(tally->ended_at[slot], 0, at) && LOAD(tally->ticket[slot]) != ticket) SWAP(tally->ended_at[slot], at, 0);
	return (uint64_t)now() - (uint64_t)LOAD(tally->ended_at[slot]) >= LONGEST_LINGER && SWAP(tally->ticket[slot], ticket, 0);
}

static void forget_the_dead(void) {
	int file = tally_file();
	for (int slot = 0, end = slots(); file && slot < end; slot++)
		if (LOAD(tally->ticket[slot])) vacate(file, slot);
}

static void take_ticket(void) {
	uint64_t ticket = ADD(tally->tickets, 1) % UINT32_MAX + 1;
	STORE(tally->ticket[self->slot], ticket);
	STORE(self->ticket, ticket);
}

static void take_slot(int file) {
	for (int slot = 0; slot < MAX_SLOTS; slot++) {
		struct flock lock = lock_of(slot);
		if (!vacate(file, slot) || fcntl(file, F_SETLK, &lock) != 0) continue;
		STORE(tally->ticket[slot], 0);
		STORE(tally->ended_at[slot], 0);
		STORE(tally->waiting[slot], 0);
		for (int card = 0; card < terms->cards; card++) {
			struct holding *h = &tally->holding[card][slot];
			for (int kind = 0; kind < KINDS; kind++) STORE(h->count[kind], 0);
			STORE(h->tentative, 0);
			STORE(h->calls, 0);
			STORE(h->starting, 0);
			STORE(h->changed_at, now());
		}
		for (int64_t seen; (seen = LOAD(tally->slots)) <= slot;) SWAP(tally->slots, seen, slot + 1);
		self->slot = slot;
		take_ticket();
		return;
	}
}

// Returns NULL if the process can have no slot.
static struct holding *own_holding(int card) {
	if (!LOAD(self->ticket)) {
		int file = tally_file();
		pthread_mutex_lock(&self->lock);
		if (file && !self->ticket) take_slot(file);
		pthread_mutex_unlock(&self->lock);
	}
	return LOAD(self->ticket) ? &tally->holding[card][self->slot] : NULL;
}

// Sums.

struct use {
	int64_t sum;
	int64_t tentative; // the part that a race may take back
	int64_t doubtful;  // the part that the next reading may take back
	int64_t lingering; // the part that ended processes have yet to give back
	int64_t started_at; // when a context that is not measured yet was made, or INT64_MAX if one is being made
};

static struct use use_of(int card) {
	const struct card_terms *on = &terms->card[card];
	int64_t uncounted = LOAD(on->uncounted), stand_in = LOAD(on->stand_in);
	struct use use = {.sum = uncounted, .doubtful = uncounted};
	for (int slot = 0, end = slots(); slot < end; slot++) {
		uint64_t ticket = LOAD(tally->ticket[slot]), word = LOAD(on->overhead[slot]);
		if (word >> TICKET_SHIFT != ticket) word = 0;
		int64_t measured = (uint8_t)(word >> CONTEXTS_SHIFT), overhead = (word & ((1 << CONTEXTS_SHIFT) - 1)) << 20;
		if (!ticket || measured == GONE) continue;
		struct holding *h = &tally->holding[card][slot];
		int64_t contexts = within(LOAD(h->count[CONTEXTS]), MAX_CONTEXTS), guessed = within(contexts - measured, MAX_CONTEXTS) * stand_in;
		int64_t held = within(LOAD(h->count[PLAIN]), LARGEST) + within(LOAD(h->count[MANAGED]), LARGEST) + overhead + guessed;
		if (LOAD(tally->ended_at[slot])) {
			use.lingering += held;
			continue;
		}
		use.sum += held;
		// What a process has beyond a plain context, it may have freed since the reading.
		use.doubtful += guessed + within(overhead - measured * stand_in, LARGEST);
		int64_t started_at = !guessed ? 0 : LOAD(h->starting) ? INT64_MAX : LOAD(h->started_at);
		if (started_at > use.started_at) use.started_at = started_at;
		use.tentative += within(LOAD(h->tentative), LARGEST);
	}
	// The watchdog misses a process that lived between two readings, and the tally one that went round it.
	if (LOAD(on->lingering) > use.lingering) use.lingering = LOAD(on->lingering);
	use.sum += use.lingering;
	use.doubtful += use.lingering;
	return use;
}

// Lingering memory is free for a program that sizes itself, since its allocation will wait for that.
static int64_t in_use(int card) {
	struct use use = use_of(card);
	return use.sum - use.lingering;
}

static bool counts(int card, enum kind kind) { return card != NO_CARD && !(kind == MANAGED && terms->oversubscribe); }
static int64_t cost_of(const struct claim *c) { return c->kind == CONTEXTS ? LOAD(terms->card[c->card].stand_in) : c->amount; }
static int64_t ceiling_of(int card) { return LOAD(terms->card[card].ceiling); }

void tally_add(int card, enum kind kind, int64_t amount) {
	struct holding *own = amount && counts(card, kind) ? own_holding(card) : NULL;
	if (!own) return;
	STORE(own->changed_at, now());
	ADD(own->count[kind], amount);
}

// An overhead holds only for the ticket with which it was measured.
void tally_end_context(int card) {
	tally_add(card, CONTEXTS, -1);
	pthread_mutex_lock(&self->lock);
	if (card != NO_CARD && self->ticket) take_ticket();
	pthread_mutex_unlock(&self->lock);
}

struct view tally_view(int card) {
	forget_the_dead();
	int64_t used = within(in_use(card), terms->limit);
	return (struct view){terms->limit, terms->total, used, within(LOAD(terms->card[card].offer) - used - terms->margin, terms->total)};
}

// Refusals.

static void refuse(int card, int64_t asked, bool shortage) {
	int64_t held = in_use(card);
	struct refusal *r = LOAD(self->refusal);
	uint64_t ticket = LOAD(self->ticket);
	if (!r || LOAD(r->ticket) != LOAD(self->refused_ticket)) r = &tally->refusal[ADD(tally->refusals, 1) % MAX_REFUSALS];
	STORE(r->at, now());
	STORE(r->asked, asked);
	STORE(r->held, held);
	STORE(r->shortage, shortage);
	STORE(r->ticket, ticket);
	STORE(self->refused_ticket, ticket);
	STORE(self->refusal, r);
}

static void grant(const struct claim *c) {
	struct refusal *r = LOAD(self->refusal);
	if (r) {
		SWAP(r->ticket, LOAD(self->refused_ticket), 0);
		STORE(self->refusal, NULL);
		STORE(tally->handled_at, now());
	}
	if (LOAD(tally->gave_up_at[c->card]) && cost_of(c) >= LOAD(tally->gave_up_on[c->card])) STORE(tally->gave_up_at[c->card], 0);
}

bool tally_could_fit(int card, int64_t bytes) {
	if (card == NO_CARD || bytes <= terms->limit) return true;
	own_holding(card);
	refuse(card, bytes, false);
	return false;
}

// Booking.

// Asks the node to raise the ceiling this high, and reports whether it has.
static bool borrow(int card, int64_t ceiling) {
	if (terms->limit == terms->share || ceiling > terms->limit) return false;
	struct sockaddr_un address = {.sun_family = AF_UNIX};
	snprintf(address.sun_path, sizeof address.sun_path, "%s/loans", shared_path);
	struct pollfd line = {socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0), POLLIN, 0};
	if (line.fd < 0) return false;
	struct loan_request request = {card, ceiling};
	char granted = 0;
	if (connect(line.fd, (struct sockaddr *)&address, sizeof address) == 0 && send(line.fd, &request, sizeof request, MSG_NOSIGNAL) > 0) {
		int64_t until = steady_now() + LOAN_TIMEOUT_MS * MILLISECOND;
		while (poll(&line, 1, within(until - steady_now(), LARGEST) / MILLISECOND) < 0 && errno == EINTR) continue;
		if (read(line.fd, &granted, 1) != 1) granted = 0;
	}
	close(line.fd);
	return granted;
}

// Waits a little, and returns true, while a reading of the card may yet show that there is room.
static bool await_reading(int card, int64_t since, const struct use *use) {
	// On a card that gives no figures, a run of refusals must not wait each time.
	bool doubted_lately = since - LOAD(self->doubted_at) < READING_WITHIN / 2;
	int64_t read_at = LOAD(terms->card[card].read_at), waited = now() - since;
	bool unread = !doubted_lately && read_at <= since, starting = !doubted_lately && read_at && read_at <= use->started_at;
	if (waited >= 0 && (starting ? waited < CONTEXT_WITHIN : (unread || use->lingering) && waited < READING_WITHIN)) {
		nap(2 * MILLISECOND);
		return true;
	}
	if (!doubted_lately) STORE(self->doubted_at, now());
	return false;
}

// Does all that can be done to fit the claim under the ceiling, and reports whether it now fits.
static bool make_room(const struct claim *c) {
	int64_t tidied_at = 0;
	for (int races = 0, loans = 0;;) {
		struct use use = use_of(c->card);
		int64_t needed = use.sum + cost_of(c), ceiling = ceiling_of(c->card);
		if (needed <= ceiling) return true;
		// The races are counted only because a racer may be frozen.
		if (needed - use.tentative <= ceiling && races++ < MOST_RACES) {
			nap(now() % RACE_PAUSE);
		} else if (!tidied_at) {
			tidied_at = now();
			forget_the_dead();
			if (c->reclaim) c->reclaim(c);
		} else if (loans < MOST_LOANS && borrow(c->card, needed)) {
			loans++;
		} else if (use.doubtful && needed - use.doubtful <= LOAD(terms->card[c->card].offer) && await_reading(c->card, tidied_at, &use)) {
			forget_the_dead();
		} else {
			return use_of(c->card).sum + cost_of(c) <= ceiling_of(c->card);
		}
	}
}

static bool makes_context(const struct claim *c) { return c->kind == CONTEXTS && c->amount; }

static void begin_call(const struct claim *c, struct holding *own) {
	ADD(own->calls, 1);
	if (makes_context(c)) ADD(own->starting, 1);
}

static void end_call(const struct claim *c, struct holding *own) {
	if (makes_context(c)) {
		STORE(own->started_at, now());
		ADD(own->starting, -1);
	}
	ADD(own->calls, -1);
}

// Counts the claim and then sums, so of two that race at least one sees the other.
static bool try_booking(const struct claim *c, struct holding *own, int64_t cost) {
	begin_call(c, own);
	ADD(own->tentative, cost);
	ADD(own->count[c->kind], c->amount);
	bool fits = use_of(c->card).sum <= ceiling_of(c->card);
	if (!fits) {
		ADD(own->count[c->kind], -c->amount);
		end_call(c, own);
	}
	ADD(own->tentative, -cost);
	return fits;
}

bool tally_book(struct claim *c) {
	if (!counts(c->card, c->kind)) return true;
	struct holding *own = own_holding(c->card);
	if (!own) return false;
	if (c->amount == 0) {
		begin_call(c, own);
		return true;
	}
	for (int races = 0; races < 10 * MOST_RACES && make_room(c); races++) {
		if (try_booking(c, own, cost_of(c))) return true;
		nap(now() % RACE_PAUSE);
	}
	refuse(c->card, cost_of(c), false);
	return false;
}

// Waits a little, and returns true, while a call within the share may wait for the card.
static bool await_memory(struct claim *c) {
	int64_t cost = c->amount ? cost_of(c) : 0, unused = terms->share - in_use(c->card);
	bool shortage = cost <= unused;
	// If the card has the rest of the share, a call of unknown size wanted more than that, or a shortage has just ended.
	if (c->card_free && !c->amount && c->card_free() >= unused) {
		if (!c->tried_again) return c->tried_again = true;
		shortage = false;
	}
	// It is noted before the wait, as a launcher with a timeout may end the process meanwhile.
	refuse(c->card, cost, shortage);
	// Programs retry with less. Each retry must be tried, and none sit out the same shortage again.
	if (!shortage || LOAD(tally->gave_up_at[c->card]) > LOAD(terms->card[c->card].calm_at)) return false;
	if (!c->wait_until) c->wait_until = steady_now() + terms->wait;
	int64_t left = c->wait_until - steady_now();
	if (left > 0) {
		nap(least(left, RETRY_EVERY));
		return true;
	}
	STORE(tally->gave_up_on[c->card], cost ? cost : LARGEST);
	STORE(tally->gave_up_at[c->card], now());
	return false;
}

bool tally_retry(struct claim *c, int result) {
	if (!counts(c->card, c->kind)) return false;
	struct holding *own = own_holding(c->card);
	if (result != SUCCESS) {
		ADD(own->count[c->kind], -c->amount);
	} else if (c->amount || c->wait_until) {
		STORE(own->changed_at, now());
		grant(c);
	}
	end_call(c, own);
	return result == OUT_OF_MEMORY && await_memory(c);
}

bool tally_correct(struct claim *c, int64_t amount) {
	int64_t more = amount - c->amount;
	if (!counts(c->card, c->kind)) return true;
	bool fits = more <= 0 || make_room(&(struct claim){.card = c->card, .kind = c->kind, .amount = more});
	if (!fits) {
		tally_add(c->card, c->kind, -c->amount);
		refuse(c->card, amount, false);
		more = amount;
	} else if (!c->amount) {
		grant(c);
	}
	tally_add(c->card, c->kind, more);
	c->amount = amount;
	return fits;
}

// Turns.

bool tally_has_neighbours(void) {
	if (!terms) return false;
	bool has = LOAD(terms->watched);
	for (int card = 0; card < terms->cards; card++) has = has || LOAD(terms->card[card].paced_until);
	return has;
}

int64_t tally_held_for(int card, int64_t at) {
	return card == NO_CARD || at >= LOAD(terms->card[card].paced_until) ? NOT_PACED : LOAD(terms->card[card].held_for);
}

bool tally_fills_gaps(int card) { return LOAD(terms->card[card].idle); }

bool tally_begin_work(void) {
	if (!terms || !LOAD(self->ticket)) return false;
	// The wait is counted in any case, as the task may be watched before it ends.
	ADD(tally->waiting[self->slot], 1);
	if (!LOAD(terms->watched)) return true;
	int64_t at = steady_now();
	// The supervisor sleeps on the bell only once the task has been quiet, so a busy task makes no system call.
	if ((uint64_t)at - (uint64_t)__atomic_exchange_n(&tally->worked_at, at, __ATOMIC_SEQ_CST) >= QUIET_AFTER / 2) {
		ADD(tally->bell, 1);
		syscall(SYS_futex, &tally->bell, FUTEX_WAKE, INT32_MAX);
	}
	return true;
}

void tally_end_work(void) {
	if (LOAD(terms->watched)) STORE(tally->worked_at, steady_now());
	ADD(tally->waiting[self->slot], -1);
}
