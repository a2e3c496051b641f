/* Device memory is one sparse anonymous file a process, so that it costs only the pages that are touched and another
 * process can map a part of it. Addresses are never used twice, and touching freed or released memory faults. */
#include <fcntl.h>
#include <pthread.h>
#include <search.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "null_gpu.h"

#define ALIGNMENT (2UL << 20)
#define PAGE_BYTES 4096UL

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static void *blocks; /* a search tree of struct block */
static char *arena;
static int arena_descriptor;
static size_t arena_used;
static long charged[CARDS];

static uintptr_t round_up(uintptr_t value, uintptr_t step) { return (value + step - 1) / step * step; }

/* Blocks that overlap are equal, so a block of one byte finds the block that holds it. */
static int compare_blocks(const void *left, const void *right) {
    const struct block *a = left;
    const struct block *b = right;
    return a->start + a->size <= b->start ? -1 : b->start + b->size <= a->start;
}

static void add_block(struct block block) {
    struct block *kept = malloc(sizeof block);
    *kept = block;
    pthread_mutex_lock(&lock);
    tsearch(kept, &blocks, compare_blocks);
    pthread_mutex_unlock(&lock);
}

static struct block look_up(const void *address, bool removes) {
    struct block probe = {.start = (char *)address, .size = 1};
    struct block block = {.kind = PAGEABLE};
    pthread_mutex_lock(&lock);
    struct block **node = tfind(&probe, &blocks, compare_blocks);
    struct block *kept = node ? *node : NULL;
    if (kept) block = *kept;
    if (kept && removes) {
        tdelete(kept, &blocks, compare_blocks);
        free(kept);
    }
    pthread_mutex_unlock(&lock);
    return block;
}

struct block find_block(const void *address) { return look_up(address, false); }

/* Takes bytes of a card's capacity, or gives them back. False if the card is full. */
bool charge(int device, long size) {
    open_context(device);
    if (__atomic_add_fetch(&charged[device], size, __ATOMIC_RELAXED) <= (long)(CARD_BYTES - CONTEXT_BYTES)) return true;
    __atomic_sub_fetch(&charged[device], size, __ATOMIC_RELAXED);
    return false;
}

size_t free_bytes(void) { return CARD_BYTES - CONTEXT_BYTES - charged[current_device()]; }

static void make_arena(void) {
    arena_descriptor = memfd_create("null-gpu", MFD_CLOEXEC);
    char *start = mmap(NULL, ARENA_BYTES + ALIGNMENT, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED || ftruncate(arena_descriptor, ARENA_BYTES + ALIGNMENT)) {
        perror("null GPU: no address space for device memory");
        abort();
    }
    arena = (char *)round_up((uintptr_t)start, ALIGNMENT);
}

static void *reserve(size_t size, size_t charge) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, make_arena);
    size_t offset = __atomic_fetch_add(&arena_used, round_up(size, ALIGNMENT), __ATOMIC_RELAXED);
    if (offset + size > ARENA_BYTES) return NULL;
    add_block((struct block){arena + offset, size, DEVICE, current_device(), charge});
    return arena + offset;
}

void *reserve_addresses(size_t size) { return reserve(size, 0); }

void map_pages(void *start, size_t size) {
    mmap(start, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, arena_descriptor, (char *)start - arena);
}

/* The contents are lost, as they are on a card. A block of another process is only let go of. */
void unmap_pages(void *start, size_t size) {
    size = round_up(size, PAGE_BYTES);
    fallocate(arena_descriptor, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, (char *)start - arena, size);
    mmap(start, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED, -1, 0);
}

void *allocate_device(size_t size) {
    if (size > CARD_BYTES || !charge(current_device(), size)) return NULL;
    void *start = reserve(size, size);
    if (start) map_pages(start, size);
    return start;
}

void free_device(void *start) {
    struct block block = look_up(start, true);
    if (block.kind != DEVICE) return;
    require_unused_before_freeing(block);
    unmap_pages(block.start, block.size);
    charge(block.device, -(long)block.charged);
}

void pin(void *start, size_t size) {
    open_context(current_device());
    add_block((struct block){.start = start, .size = size, .kind = PINNED});
    COUNT(pinned_bytes, size);
}

size_t unpin(void *start) {
    size_t size = look_up(start, true).size;
    COUNT(pinned_bytes, -(long)size);
    return size;
}

static void mark_shared(void *start, const struct shared_block *shared, int descriptor) {
    struct block block = look_up(start, true);
    block.ledger = open_ledger(shared->process, descriptor);
    block.offset = shared->offset;
    add_block(block);
}

/* As on a card, only what cudaMalloc gave can be shared this way. */
bool export_block(void *start, struct shared_block *shared) {
    struct block block = find_block(start);
    if (!block.charged) return false;
    *shared = (struct shared_block){getpid(), arena_descriptor, block.start - arena, block.size};
    mark_shared(start, shared, arena_descriptor);
    return true;
}

void *import_block(const struct shared_block *shared) {
    char path[64];
    sprintf(path, "/proc/%d/fd/%d", shared->process, shared->descriptor);
    int descriptor = shared->process == getpid() ? -1 : open(path, O_RDWR);
    if (descriptor < 0) return NULL;
    void *start = reserve_addresses(shared->size);
    if (start) mmap(start, shared->size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, descriptor, shared->offset);
    if (start) mark_shared(start, shared, descriptor);
    close(descriptor);
    return start;
}

/* Zeroes memory by dropping its whole pages, so that a cache of many gigabytes costs nothing. */
void null_gpu_clear(void *start, size_t size) {
    char *end = (char *)start + size;
    char *first_page = (char *)round_up((uintptr_t)start, PAGE_BYTES);
    char *last_page = (char *)((uintptr_t)end / PAGE_BYTES * PAGE_BYTES);
    if (size < ALIGNMENT || madvise(first_page, last_page - first_page, MADV_REMOVE)) {
        memset(start, 0, size);
        return;
    }
    memset(start, 0, first_page - (char *)start);
    memset(last_page, 0, end - last_page);
}
