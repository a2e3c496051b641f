/* Which work the host has seen finish. All work is done at once, but it counts as unfinished until the host has waited
 * for it: for its stream, for the device, or for an event or a stream that comes after it. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "null_gpu.h"

#define MOST_STREAMS 256
#define POISON 0xFF /* NaN as a float, and -1 as an integer */

/* A point in time, as the number of launches on each stream that lie before it. An event is one of these. */
struct moment {
    long launches[MOST_STREAMS];
};

/* The result of a copy to the host that is not finished yet. */
struct withheld {
    struct withheld *next;
    struct ticket ticket;
    char *start;
    size_t size;
    char bytes[];
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static void *handles[MOST_STREAMS];
static struct moment queued[MOST_STREAMS]; /* the end of each stream */
static int stream_count;
static struct moment finished;
static struct withheld *withheld;

static int index_of(void *stream) {
    for (int index = 0; index < stream_count; index++)
        if (handles[index] == stream) return index;
    if (stream_count == MOST_STREAMS) return 0; /* sharing a number can only hide a race */
    handles[stream_count] = stream;
    return stream_count++;
}

static void advance(struct moment *moment, const struct moment *to) {
    for (int index = 0; index < stream_count; index++)
        if (moment->launches[index] < to->launches[index]) moment->launches[index] = to->launches[index];
}

bool is_finished(struct ticket ticket) { return finished.launches[ticket.stream] >= ticket.launch; }

/* Writes the withheld results that are finished, or that lie in the given range. */
static void deliver(const char *start, size_t size) {
    for (struct withheld **link = &withheld; *link;) {
        struct withheld *copy = *link;
        if (is_finished(copy->ticket) || (start < copy->start + copy->size && copy->start < start + size)) {
            memcpy(copy->start, copy->bytes, copy->size);
            *link = copy->next;
            free(copy);
        } else {
            link = &copy->next;
        }
    }
}

/* Takes the lock over from its caller. */
static void announce_finished(void) {
    deliver(NULL, 0);
    pthread_mutex_unlock(&lock);
    forget_finished_uses();
}

void queue_work(void *stream) {
    if (null_gpu_is_capturing()) return;
    pthread_mutex_lock(&lock);
    int index = index_of(stream);
    queued[index].launches[index]++;
    pthread_mutex_unlock(&lock);
}

struct ticket last_work(void *stream) {
    pthread_mutex_lock(&lock);
    int index = index_of(stream);
    struct ticket ticket = {index, queued[index].launches[index]};
    pthread_mutex_unlock(&lock);
    return ticket;
}

void *new_event(void) {
    open_context(current_device());
    return calloc(1, sizeof(struct moment));
}

void record_event(void *event, void *stream) {
    if (!event || null_gpu_is_capturing()) return;
    pthread_mutex_lock(&lock);
    *(struct moment *)event = queued[index_of(stream)];
    pthread_mutex_unlock(&lock);
}

void queue_behind_event(void *stream, void *event) {
    if (!event || null_gpu_is_capturing()) return;
    pthread_mutex_lock(&lock);
    advance(&queued[index_of(stream)], event);
    pthread_mutex_unlock(&lock);
}

void finish_event(void *event) {
    pthread_mutex_lock(&lock);
    if (event) advance(&finished, event);
    announce_finished();
}

void finish_stream(void *stream) {
    pthread_mutex_lock(&lock);
    advance(&finished, &queued[index_of(stream)]);
    announce_finished();
}

void finish_device(void) {
    pthread_mutex_lock(&lock);
    for (int index = 0; index < stream_count; index++) finished.launches[index] = queued[index].launches[index];
    announce_finished();
}

void report_race(const char *what) {
    fprintf(stderr, "null GPU: race: %s\n", what);
    abort(); /* Python's fault handler then prints the stack */
}

/* What a kernel reads is not known here, so any unfinished one may be reading the memory. */
void require_idle_before_unmapping(void) {
    pthread_mutex_lock(&lock);
    for (int index = 0; index < stream_count; index++)
        if (finished.launches[index] < queued[index].launches[index])
            report_race("memory is unmapped while work on the device may be unfinished");
    pthread_mutex_unlock(&lock);
}

/* Hides what the stream's last copy has put in pinned memory, until the host has waited for it. */
void null_gpu_withhold(char *start, size_t size, void *stream) {
    struct withheld *copy = malloc(sizeof *copy + size);
    *copy = (struct withheld){NULL, last_work(stream), start, size};
    memcpy(copy->bytes, start, size);
    memset(start, POISON, size);
    pthread_mutex_lock(&lock);
    copy->next = withheld;
    withheld = copy;
    deliver(NULL, 0);
    pthread_mutex_unlock(&lock);
}

/* The device's own later work may use such memory without the host's waiting. */
void deliver_to_device(const void *start, size_t size) {
    pthread_mutex_lock(&lock);
    deliver(start, size);
    pthread_mutex_unlock(&lock);
}
