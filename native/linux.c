// Every Linux-only call in the native code: futexes, and file mappings that outlive truncation.
#define _GNU_SOURCE
#include "linux.h"

#include <errno.h>
#include <limits.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "pool.h"

#ifndef MADV_POPULATE_READ
#define MADV_POPULATE_READ 22
#endif

void sleep_while_equal(_Atomic uint32_t *word, uint32_t value) {
    syscall(SYS_futex, word, FUTEX_WAIT_PRIVATE, value, NULL, NULL, 0);
}

void wake_sleepers(_Atomic uint32_t *word) { syscall(SYS_futex, word, FUTEX_WAKE_PRIVATE, INT_MAX, NULL, NULL, 0); }

void yield_core(void) { sched_yield(); }

int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000LL + now.tv_nsec;
}

enum { MOST_MAPPINGS = 16384 };
static nx_mapping mappings[MOST_MAPPINGS];  // a slot is taken while it has a size, and live while it has data
static struct sigaction earlier_action;

// Jumping out would strand the other workers, so the kernel is left to finish on zeros.
static void on_bus_error(int number, siginfo_t *fault, void *context) {
    (void)context;
    for (nx_mapping *mapping = mappings; mapping < mappings + MOST_MAPPINGS; mapping++) {
        uint8_t *data = __atomic_load_n(&mapping->data, __ATOMIC_ACQUIRE);
        if (!data || (uintptr_t)fault->si_addr - (uintptr_t)data >= mapping->size) continue;
        __atomic_store_n(&mapping->faulted, 1, __ATOMIC_RELEASE);
        if (mmap(data, mapping->size, PROT_READ, MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) == data) return;
    }
    sigaction(number, &earlier_action, NULL);
    raise(number);
}

static void note_earlier_action(void) { sigaction(SIGBUS, NULL, &earlier_action); }

// Done for each mapping, because libraries such as LLVM put their own handler in when they first run.
static void catch_bus_errors(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, note_earlier_action);
    sigaction(SIGBUS, &(struct sigaction){.sa_sigaction = on_bus_error, .sa_flags = SA_SIGINFO}, NULL);
}

// A fault maps the cached pages around it too, up to 2 MiB, but never past its memory area. Advice that
// differs splits areas, so marking all that is not paged in as MADV_RANDOM keeps it out of the resident set.
static uint8_t *map_cold(uint8_t *place, int fd, size_t size) {
    uint8_t *data = mmap(place, size, PROT_READ, MAP_SHARED | (place ? MAP_FIXED : 0), fd, 0);
    if (data == MAP_FAILED) return NULL;
    madvise(data, size, MADV_RANDOM);
    madvise(data, size, MADV_HUGEPAGE);
    return data;
}

bool nx_map_part(nx_mapping *mapping, int fd, size_t start, size_t size) {
    return map_cold(mapping->data + start, fd, size);
}

nx_mapping *nx_map_file(int fd, size_t size) {
    catch_bus_errors();
    uint8_t *data = map_cold(NULL, fd, size);
    if (!data) return NULL;
    for (nx_mapping *mapping = mappings; mapping < mappings + MOST_MAPPINGS; mapping++) {
        if (!__sync_bool_compare_and_swap(&mapping->size, 0, size)) continue;
        mapping->faulted = 0;
        __atomic_store_n(&mapping->data, data, __ATOMIC_RELEASE);
        return mapping;
    }
    munmap(data, size);
    errno = EMFILE;
    return NULL;
}

void nx_unmap_file(nx_mapping *mapping) {
    munmap(__atomic_exchange_n(&mapping->data, NULL, __ATOMIC_ACQ_REL), mapping->size);
    __atomic_store_n(&mapping->size, 0, __ATOMIC_RELEASE);
}

enum { HUGE_PAGE = 2 << 20 };

typedef struct { uintptr_t start, stop; int advice; } advice_job;

static void advise_item(const void *job, int item) {
    const advice_job *j = job;
    uintptr_t start = (j->start / HUGE_PAGE + item) * HUGE_PAGE, stop = start + HUGE_PAGE;
    if (start < j->start) start = j->start;
    madvise((void *)start, (stop < j->stop ? stop : j->stop) - start, j->advice);
}

// Filling or emptying page tables is work, so the threads share it, a table each.
static void advise_in_parallel(nx_pool *pool, uint8_t *data, size_t size, int advice) {
    advice_job job = {(uintptr_t)data, (uintptr_t)data + size, advice};
    for_each_item(pool, advise_item, &job, (job.stop - 1) / HUGE_PAGE - job.start / HUGE_PAGE + 1);
}

// Through a mapping that asks for huge pages, because the cache then holds the file in those, which makes
// every later page-in many times cheaper. Only one of them is resident here at a time.
void nx_read_into_cache(int fd, size_t start, size_t stop) {
    start -= start % HUGE_PAGE;
    size_t size = (stop - start + HUGE_PAGE - 1) / HUGE_PAGE * HUGE_PAGE;
    uint8_t *data = mmap(NULL, size, PROT_READ, MAP_SHARED, fd, start);
    if (data == MAP_FAILED) return;
    madvise(data, size, MADV_HUGEPAGE);
    for (size_t at = 0; at < size; at += HUGE_PAGE) {
        // Past the end of the file, or before Linux 5.14, this fails; it raises no signal.
        if (madvise(data + at, HUGE_PAGE, MADV_POPULATE_READ)) madvise(data + at, HUGE_PAGE, MADV_WILLNEED);
        madvise(data + at, HUGE_PAGE, MADV_DONTNEED);
    }
    munmap(data, size);
}

// Populating is only a head start: where it fails, as before Linux 5.14, the kernels fault the pages in.
void nx_populate(nx_pool *pool, nx_mapping *mapping, size_t start, size_t stop) {
    madvise(mapping->data + start, stop - start, MADV_NORMAL);
    advise_in_parallel(pool, mapping->data + start, stop - start, MADV_POPULATE_READ);
}

// Gives the range's memory area back to its neighbours. Its pages stay, but the kernel reclaims them sooner.
void nx_merge(nx_mapping *mapping, size_t start, size_t stop) {
    madvise(mapping->data + start, stop - start, MADV_RANDOM);
}

void nx_drop(nx_pool *pool, nx_mapping *mapping, size_t start, size_t stop) {
    advise_in_parallel(pool, mapping->data + start, stop - start, MADV_DONTNEED);
    nx_merge(mapping, start, stop);
}
