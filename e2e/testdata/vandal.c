// Does to its task's limiter what no front would.
#include <err.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <time.h>
#include <unistd.h>

#include "layout.h"

static _Noreturn void flood(void) {
	struct sockaddr_un address = {AF_UNIX, "/.gpushare/limiter/loans"};
	for (;;) {
		int line = socket(AF_UNIX, SOCK_SEQPACKET, 0);
		struct loan_request request = {random() % 3 - 1, (random() - RAND_MAX / 4) << random() % 4 * 10};
		if (connect(line, (struct sockaddr *)&address, sizeof address) != 0) err(1, "connecting");
		send(line, &request, sizeof request - random() % 2, MSG_NOSIGNAL);
		close(line);
	}
}

int main(int count, char **args) {
	int file = open("/.gpushare/limiter/tally", O_RDWR);
	struct tally *tally = mmap(NULL, sizeof *tally, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
	if (count != 2 || tally == MAP_FAILED) err(2, "opening the tally");
	if (strcmp(args[1], "flood") == 0) flood();
	if (strcmp(args[1], "cut") == 0) return ftruncate(file, 1);
	if (strcmp(args[1], "forge") == 0) {
		struct timespec now;
		clock_gettime(CLOCK_REALTIME, &now);
		tally->refusal[0] = (struct refusal){.ticket = 1, .at = now.tv_sec * 1000000000 + now.tv_nsec, .asked = 1 << 20, .shortage = 1};
		return 0;
	}
	for (time_t until = time(NULL) + 2; time(NULL) < until; usleep(10000))
		for (size_t i = 0; i < sizeof *tally; i++) ((char *)tally)[i] = random();
	return 0;
}
