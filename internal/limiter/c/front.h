// What both fronts have in common. front.go writes real paths over the two placeholders.
#pragma once

#include <stddef.h>

#define EXPORT __attribute__((visibility("default")))

extern char real_path[];   // NVIDIA's library, under another name
extern char shared_path[]; // the folder with the terms, the tally and the socket

// Returns NULL for a function that NVIDIA's library lacks.
void *real_function(const char *name);

// Returns zeroed memory that is zeroed again in a child, even one made by a raw clone. It is NULL if there is none.
void *wiped_on_fork(size_t bytes);
