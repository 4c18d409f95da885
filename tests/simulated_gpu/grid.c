/* Runs a kernel over a grid, with a fibre for each thread, and checks every load and store.
 *
 * A warp runs until all its lanes wait at the block's barrier, before the next warp starts, and a
 * lane until it must wait. That is the widest skew that a GPU allows. Orders vary between launches.
 */
#undef _FORTIFY_SOURCE /* It forbids jumps between stacks. */
#include <setjmp.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>

enum { WARP = 32, MOST_THREADS = 256, STACK = 1 << 18, POISON = 0xFF };
enum state { READY, AT_SHUFFLE, AT_WARP_BARRIER, AT_BARRIER, DONE };

/* An access by a thread, between two barriers of its block and two of its warp. */
typedef struct { uint32_t block; uint32_t thread : 8, epoch : 12, warp_epoch : 12; } stamp;
typedef struct { jmp_buf resume; enum state state; int is_made; uint32_t shuffles, sent[2]; } fibre;

char *heap, *allocated; /* Device memory, and a flag for each byte of it. */
char fault[200];
static size_t heap_size, tracked_size; /* Races are looked for in the first part of the heap. */
static stamp *writers, *readers, now;
static uint32_t first_block, block, blocks, launches, warp_epochs[MOST_THREADS / WARP];
static fibre fibres[MOST_THREADS];
static jmp_buf scheduler, abandon;
static void (*kernel)(const int64_t *);
static const int64_t *parameters;

static void *reserve(size_t size) {
    return mmap(0, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
}

void create_heap(size_t size, size_t tracked) {
    heap = reserve(heap_size = size), allocated = reserve(size), tracked_size = tracked;
    writers = reserve(tracked * sizeof(stamp)), readers = reserve(tracked * sizeof(stamp));
}

static void fail(const char *what) {
    snprintf(fault, sizeof fault, "%s, in thread %d of block %u", what, now.thread, block);
    _longjmp(abandon, 1);
}

static int is_concurrent(stamp other) {
    if (other.block < first_block) return 0;
    if (other.block != now.block) return 1;
    if (other.thread == now.thread || other.epoch != now.epoch) return 0;
    return other.thread / WARP != now.thread / WARP || other.warp_epoch == now.warp_epoch;
}

/* `kind` is 0 for a load, 1 for a store, and 2 for what any number of threads may do at once. */
void sim_access(char *address, int64_t size, int64_t alignment, int64_t kind) {
    size_t at = address - heap;
    if ((uintptr_t)address % alignment) fail("a misaligned access");
    if (at >= heap_size) { /* Only a thread's own stack and a module's constants lie outside. */
        if ((uintptr_t)address < 1 << 20) fail("an access through a null pointer");
        return;
    }
    if (!allocated[at] || !allocated[at + size - 1]) fail("an access out of bounds");
    for (size_t byte = at; kind != 2 && at < tracked_size && byte < at + size; byte++) {
        if (is_concurrent(writers[byte])) fail("a race with another thread's store");
        if (kind && is_concurrent(readers[byte])) fail("a race with another thread's load");
        if (kind || !is_concurrent(readers[byte])) (kind ? writers : readers)[byte] = now;
    }
}

static void wait_at(enum state state) {
    fibres[now.thread].state = state;
    if (!_setjmp(fibres[now.thread].resume)) _longjmp(scheduler, 1);
}

static uint32_t shuffle(uint32_t mask, uint32_t value, uint32_t lane) {
    fibre *own = &fibres[now.thread];
    int side = own->shuffles++ & 1;
    if (mask != UINT32_MAX || lane >= WARP) fail("a shuffle that is not of the whole warp");
    own->sent[side] = value;
    wait_at(AT_SHUFFLE);
    return fibres[now.thread / WARP * WARP + lane].sent[side];
}

/* The last operand of a shuffle is the furthest lane that it may read. */
uint32_t sim_shfl_sync_bfly_i32(uint32_t mask, uint32_t value, uint32_t bits, uint32_t bound) {
    uint32_t lane = now.thread % WARP;
    return shuffle(mask, value, (lane ^ bits) <= bound ? lane ^ bits : lane);
}
uint32_t sim_shfl_sync_up_i32(uint32_t mask, uint32_t value, uint32_t gap, uint32_t bound) {
    uint32_t lane = now.thread % WARP;
    return shuffle(mask, value, lane >= gap + bound ? lane - gap : lane);
}
uint32_t sim_shfl_sync_idx_i32(uint32_t mask, uint32_t value, uint32_t lane, uint32_t bound) {
    return shuffle(mask, value, lane <= bound ? lane : now.thread % WARP);
}
void sim_bar_warp_sync(uint32_t mask) { wait_at(AT_WARP_BARRIER); }
void sim_barrier_cta_sync_aligned_all(uint32_t barrier) { wait_at(AT_BARRIER); }
uint32_t sim_read_ptx_sreg_tid_x(void) { return now.thread; }
uint32_t sim_read_ptx_sreg_ctaid_x(void) { return block; }
uint32_t sim_read_ptx_sreg_nctaid_x(void) { return blocks; }

static void fibre_main(void) {
    for (;;) {
        kernel(parameters);
        wait_at(DONE);
    }
}

static void resume(int thread) {
    static char *stacks;
    fibre *own = &fibres[thread];
    now.thread = thread, now.warp_epoch = warp_epochs[thread / WARP];
    if (_setjmp(scheduler)) return;
    if (own->is_made) _longjmp(own->resume, 1);
    /* A context starts the fibre. Switching by contexts would make a system call each time. */
    ucontext_t context;
    if (!stacks) stacks = reserve((size_t)STACK * MOST_THREADS);
    getcontext(&context);
    context.uc_stack = (stack_t){.ss_sp = stacks + (size_t)thread * STACK, .ss_size = STACK};
    makecontext(&context, fibre_main, 0);
    own->is_made = 1;
    setcontext(&context);
}

/* Which of `count` goes at this turn: forwards, backwards, or in strides. */
static uint32_t in_turn(uint32_t turn, uint32_t count) {
    if (launches % 3 == 0) return turn;
    return launches % 3 == 1 ? count - 1 - turn : (turn * 1000000007ull + launches) % count;
}

static enum state run_warp(int warp) {
    for (fibre *lanes = &fibres[warp * WARP];;) {
        for (int turn = 0; turn < WARP; turn++) resume(warp * WARP + in_turn(turn, WARP));
        for (int lane = 1; lane < WARP; lane++)
            if (lanes[lane].state != lanes[0].state) fail("lanes that wait for different things");
        if (lanes[0].state >= AT_BARRIER) return lanes[0].state;
        warp_epochs[warp] += lanes[0].state == AT_WARP_BARRIER;
    }
}

static void run_block(int threads) {
    for (int done = 0; !done; now.epoch++) {
        for (int turn = 0; turn < threads / WARP; turn++)
            done += run_warp(in_turn(turn, threads / WARP)) == DONE;
        if (done % (threads / WARP)) fail("a barrier that some warps never reach");
    }
}

/* `shared` has the start and the size of each array in shared memory. Gives nonzero on a fault. */
int run_grid(void (*code)(const int64_t *), const int64_t *words, uint32_t block_count, int threads,
             int waits, const int64_t *shared, int shared_count) {
    kernel = code, parameters = words, blocks = block_count, first_block = now.block + 1, launches++;
    if (_setjmp(abandon)) {
        memset(fibres, 0, sizeof fibres);
        return 1;
    }
    if (waits && threads % WARP) fail("a warp that is not whole");
    for (uint32_t turn = 0; turn < blocks; turn++) {
        block = in_turn(turn, blocks), now.block++;
        for (int at = 0; at < 2 * shared_count; at += 2) {
            char *start = memset((char *)shared[at], POISON, shared[at + 1]);
            memset(writers + (start - heap), 0, shared[at + 1] * sizeof(stamp));
            memset(readers + (start - heap), 0, shared[at + 1] * sizeof(stamp));
        }
        if (waits) run_block(threads);
        for (int thread = 0; !waits && thread < threads; thread++)
            now.thread = in_turn(thread, threads), kernel(parameters);
    }
    return 0;
}
