// Each thread starts on its own stretch of the items, so it reads memory in one stream, and then
// steals from the far end of the others'. Only items are waited for, never threads: a worker that
// is asleep or descheduled delays nothing unless it holds one.
#include "pool.h"

#include "linux.h"

enum {
    LINE = 128,  // two cache lines, since neighbours are fetched in pairs
    SPINS_PER_LOOK = 64,
    YIELD_AFTER_NS = 20000,
    SLEEP_AFTER_NS = 300000,
};

// A word that threads can wait on.
typedef struct { _Alignas(LINE) _Atomic uint32_t value, sleepers; } watched;

typedef struct { _Alignas(LINE) _Atomic uint64_t next_and_end; } stretch;

struct nx_pool {
    watched round, unfinished;
    // Read only by a thread that has claimed an item, so they can't change under it.
    _Alignas(LINE) task run;
    const void *job;
    int threads;
    _Atomic bool stopping;
    stretch stretches[];
};

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static void wait_while_equal(watched *word, uint32_t value, bool may_yield) {
    for (int64_t start = 0;;) {
        for (int spin = 0; spin < SPINS_PER_LOOK; spin++) {
            if (atomic_load(&word->value) != value) return;
            relax();
        }
        int64_t now = nanoseconds();
        if (!start) start = now;
        if (now - start > SLEEP_AFTER_NS) break;
        if (may_yield && now - start > YIELD_AFTER_NS) yield_core();
    }
    atomic_fetch_add(&word->sleepers, 1);
    while (atomic_load(&word->value) == value) sleep_while_equal(&word->value, value);
    atomic_fetch_sub(&word->sleepers, 1);
}

static void add_and_wake(watched *word, uint32_t amount) {
    atomic_fetch_add(&word->value, amount);
    if (atomic_load(&word->sleepers)) wake_sleepers(&word->value);
}

// A claim takes a quarter of what is left, so claims are few at first and small at the end.
static bool claim(stretch *from, bool own, uint32_t *first, uint32_t *count) {
    for (uint64_t seen = atomic_load(&from->next_and_end);;) {
        uint32_t next = seen >> 32, end = (uint32_t)seen;
        if (next == end) return false;
        *count = (end - next + 3) / 4;
        *first = own ? next : end - *count;
        uint64_t rest = own ? seen + ((uint64_t)*count << 32) : seen - *count;
        if (atomic_compare_exchange_weak(&from->next_and_end, &seen, rest)) return true;
    }
}

static void work(nx_pool *pool, int thread) {
    uint32_t done = 0, first, count;
    for (int distance = 0; distance < pool->threads; distance++) {
        stretch *from = &pool->stretches[(thread + distance) % pool->threads];
        for (; claim(from, distance == 0, &first, &count); done += count)
            for (uint32_t item = first; item < first + count; item++) pool->run(pool->job, item);
    }
    if (done) add_and_wake(&pool->unfinished, -done);
}

void for_each_item(nx_pool *pool, task run, const void *job, int items) {
    if (items <= 1 || pool->threads == 1) {
        for (int item = 0; item < items; item++) run(job, item);
        return;
    }
    pool->run = run;
    pool->job = job;
    atomic_store_explicit(&pool->unfinished.value, items, memory_order_relaxed);
    uint64_t next = 0;
    for (int thread = 0; thread < pool->threads; thread++) {
        uint64_t end = ((uint64_t)items * (thread + 1) + pool->threads - 1) / pool->threads;
        atomic_store_explicit(&pool->stretches[thread].next_and_end, next << 32 | end, memory_order_release);
        next = end;
    }
    add_and_wake(&pool->round, 1);
    work(pool, 0);
    for (uint32_t left; (left = atomic_load(&pool->unfinished.value));)
        wait_while_equal(&pool->unfinished, left, false);
}

int pool_threads(const nx_pool *pool) { return pool->threads; }

size_t nx_pool_bytes(int threads) { return LINE + sizeof(nx_pool) + threads * sizeof(stretch); }

nx_pool *nx_pool_init(void *zeroed, int threads) {
    nx_pool *pool = (nx_pool *)(((uintptr_t)zeroed + LINE - 1) / LINE * LINE);
    pool->threads = threads;
    return pool;
}

void nx_pool_serve(nx_pool *pool, int thread) {
    for (;;) {
        uint32_t round = atomic_load(&pool->round.value);
        if (atomic_load(&pool->stopping)) return;
        work(pool, thread);
        wait_while_equal(&pool->round, round, true);
    }
}

void nx_pool_stop(nx_pool *pool) {
    atomic_store(&pool->stopping, true);
    add_and_wake(&pool->round, 1);
}
