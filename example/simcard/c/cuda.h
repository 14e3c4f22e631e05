// What CUDA would do for the workload. Sizes are in MiB. Failures other than
// a full card end the process, with CUDA's words.
#pragma once

#include <stdbool.h>
#include <stdint.h>

void cuda_pin(int index); // sees that card alone, whatever /dev and the environment say
void cuda_select(int device);
void cuda_print_devices(void);
bool cuda_use(int64_t size); // false, having printed the error, if it does not fit
void cuda_manage(int64_t size);
void cuda_work(int percent); // keeps the card that busy from now on
int64_t cuda_total(void);
int64_t cuda_used(void);
