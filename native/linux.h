// What the thread pool needs from the operating system.
#pragma once
#include <stdatomic.h>
#include <stdint.h>

void sleep_while_equal(_Atomic uint32_t *word, uint32_t value);
void wake_sleepers(_Atomic uint32_t *word);
void yield_core(void);
int64_t nanoseconds(void);
