/* Device memory that two processes use. Each notes its unfinished work on it in a ledger that both can read, which lies
 * behind the owner's memory in the same file. Using what the other has not finished with is a race, unless both
 * only read it. */
#include <signal.h>
#include <stdint.h>
#include <sys/mman.h>
#include <unistd.h>

#include "null_gpu.h"

#define MOST_USES 4096 /* further ones go unnoticed */
#define MOST_LEDGERS 64

struct use {
    pid_t process;
    struct ticket ticket;
    size_t start, end; /* in the owner's file */
    bool may_write;
};

struct ledger {
    bool is_locked;
    int count;
    struct use uses[MOST_USES];
};

static struct ledger *ledgers[MOST_LEDGERS];
static pid_t owners[MOST_LEDGERS];
static int ledger_count;

static void acquire(struct ledger *ledger) {
    while (__atomic_test_and_set(&ledger->is_locked, __ATOMIC_ACQUIRE)) usleep(10);
}

static void release(struct ledger *ledger) { __atomic_clear(&ledger->is_locked, __ATOMIC_RELEASE); }

struct ledger *open_ledger(int owner, int descriptor) {
    for (int index = 0; index < ledger_count; index++)
        if (owners[index] == owner) return ledgers[index];
    if (ledger_count == MOST_LEDGERS) return NULL;
    owners[ledger_count] = owner;
    ledgers[ledger_count] = mmap(NULL, sizeof(struct ledger), PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, ARENA_BYTES);
    return ledgers[ledger_count++];
}

static bool is_in_use(struct ledger *ledger, size_t start, size_t end, bool by_this_process, bool counts_reads) {
    pid_t own = getpid();
    bool is_found = false;
    acquire(ledger);
    for (struct use *use = ledger->uses; !is_found && use < ledger->uses + ledger->count; use++) {
        bool overlaps = start < use->end && use->start < end && (use->may_write || counts_reads);
        is_found = overlaps && (use->process == own) == by_this_process && !kill(use->process, 0);
    }
    release(ledger);
    return is_found;
}

static void note_use(const char *address, size_t size, void *stream, bool may_write) {
    if (!ledger_count || !size || null_gpu_is_capturing()) return;
    struct block block = find_block(address);
    if (!block.ledger) return;
    size_t start = block.offset + (address - block.start);
    if (is_in_use(block.ledger, start, start + size, false, may_write))
        report_race("shared memory is used while another process's work on it may be unfinished");
    struct use use = {getpid(), last_work(stream), start, start + size, may_write};
    acquire(block.ledger);
    if (block.ledger->count < MOST_USES && !is_finished(use.ticket)) block.ledger->uses[block.ledger->count++] = use;
    release(block.ledger);
}

/* Notes that the stream's last launch reads or writes these bytes. */
void null_gpu_use(const char *address, size_t size, void *stream) { note_use(address, size, stream, true); }

/* Notes that it only reads them. */
void null_gpu_read(const char *address, size_t size, void *stream) { note_use(address, size, stream, false); }

void require_unused_before_freeing(struct block block) {
    if (!block.ledger) return;
    bool is_owner = block.charged;
    if (is_owner && is_in_use(block.ledger, block.offset, block.offset + block.size, false, true))
        report_race("shared memory is freed while another process's work on it may be unfinished");
    if (!is_owner && is_in_use(block.ledger, block.offset, block.offset + block.size, true, true))
        report_race("shared memory is closed while work on it may be unfinished");
}

void forget_finished_uses(void) {
    for (int index = 0; index < ledger_count; index++) {
        struct ledger *ledger = ledgers[index];
        pid_t own = getpid();
        int kept = 0;
        acquire(ledger);
        for (struct use *use = ledger->uses; use < ledger->uses + ledger->count; use++)
            if (use->process != own || !is_finished(use->ticket)) ledger->uses[kept++] = *use;
        ledger->count = kept;
        release(ledger);
    }
}
