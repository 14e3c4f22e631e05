// Hard limits for cgroups. The library writes them and workloads read them.
#include "state.h"

#include <libgen.h>
#include <limits.h>
#include <linux/magic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/vfs.h>

static bool in_cgroup2(const char *path) {
	struct statfs fs;
	return statfs(path, &fs) == 0 && fs.f_type == CGROUP2_SUPER_MAGIC;
}

// What follows the mount point is the cgroup's name in /proc/self/cgroup.
static size_t mount_length(const char *dir) {
	char path[PATH_MAX];
	strcpy(path, dir);
	size_t length = strlen(path);
	while (strcmp(dirname(path), "/") != 0 && in_cgroup2(path)) length = strlen(path);
	return length;
}

// As on a real card, a limit ends with its cgroup.
void limits_sweep(int card) {
	for (int i = 0; i < MAX_LIMITS; i++) {
		struct limit *limit = &state->memory[card].limits[i];
		struct stat dir;
		if (limit->size && (stat(limit->dir, &dir) != 0 || dir.st_ino != limit->inode)) limit->size = 0;
	}
}

bool limit_set(int card, const char *cgroup_dir, int64_t size) {
	char dir[PATH_MAX];
	struct stat info;
	if (!realpath(cgroup_dir, dir) || !in_cgroup2(dir) || stat(dir, &info) != 0) return false;

	struct limit *spare = NULL;
	for (int i = 0; i < MAX_LIMITS; i++) {
		struct limit *limit = &state->memory[card].limits[i];
		if (!limit->size) {
			spare = limit;
		} else if (limit->inode == info.st_ino) {
			limit->size = size;
			return true;
		}
	}
	if (!spare || strlen(dir) >= sizeof spare->dir) return false;
	strcpy(spare->dir, dir);
	spare->inode = info.st_ino;
	spare->mount_length = mount_length(dir);
	spare->size = size;
	return true;
}

static bool own_cgroup(char line[PATH_MAX]) {
	FILE *file = fopen("/proc/self/cgroup", "re");
	if (!file) return false;
	bool found = false;
	while (!found && fgets(line, PATH_MAX, file)) found = strncmp(line, "0::", 3) == 0;
	(void)fclose(file);
	return found;
}

int limit_of_self(int card) {
	char line[PATH_MAX];
	if (!state->cards[card].hard_limits || !own_cgroup(line)) return NO_LIMIT;
	const char *own = line + strlen("0::");
	// In a cgroup namespace that name is "/", and the cgroup is the one that is mounted.
	struct stat mounted;
	bool in_namespace = strcmp(own, "/\n") == 0 && in_cgroup2("/sys/fs/cgroup") && stat("/sys/fs/cgroup", &mounted) == 0;
	for (int i = 0; i < MAX_LIMITS; i++) {
		struct limit *limit = &state->memory[card].limits[i];
		if (!limit->size) continue;
		if (in_namespace && mounted.st_ino == limit->inode) return i;
		const char *name = limit->dir + limit->mount_length;
		size_t length = strlen(name);
		if (strncmp(own, name, length) == 0 && (own[length] == '/' || own[length] == '\n')) return i;
	}
	return NO_LIMIT;
}
