#pragma once
#include "nexamux.h"

typedef void (*task)(const void *job, int item);

// Calls run(job, item) for each item from 0 to items - 1, and returns when all are done.
void for_each_item(nx_pool *pool, task run, const void *job, int items);
int pool_threads(const nx_pool *pool);
