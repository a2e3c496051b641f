/* What the stand-in libraries share. It is defined in libcuda, which all the others link to. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#define CARDS 8
#define CARD_NAME "NVIDIA H100 80GB HBM3"
#define CARD_BYTES (81559UL << 20)
#define CONTEXT_BYTES (600UL << 20)
#define ARENA_BYTES (16UL << 40)
#define CUDA_RELEASE 13000
#define DRIVER_RELEASE "580.82.07"
#define UUID_FORMAT "GPU-%02x000000-0000-0000-0000-000000000000"
#define BUS_FORMAT "0000:%02X:00.0"

/* devices.c. A card is one of the machine's eight; a device is an index among the cards that this process sees. */
int visible_devices(void);
int card_of(int device);
int current_device(void);
void select_device(int device);
void open_context(int device);
bool has_context(int device);
int device_attribute(int attribute);
void *new_handle(void);

/* activity.c. The fields are those of Counters in counters.py. */
struct counters {
    long launches, uncomputed_launches, waits, pageable_copies, bytes_to_device, bytes_to_host, pinned_bytes, contexts;
};
extern struct counters null_gpu_counters;
#define COUNT(field, amount) __atomic_add_fetch(&null_gpu_counters.field, (amount), __ATOMIC_RELAXED)

bool is_counting(void);
bool null_gpu_is_capturing(void);
void set_capturing(bool capturing);
int launch(void *stream);
int null_gpu_launch_computed(void *stream);
int wait_for_device(void);
int wait_for_stream(void *stream);
int wait_for_event(void *event);
int copy_bytes(void *to, const void *from, size_t size, void *stream);
int set_bytes(void *to, int value, size_t size, void *stream);

/* streams.c. A ticket names one launch. */
struct ticket {
    int stream;
    long launch;
};

void queue_work(void *stream);
struct ticket last_work(void *stream);
bool is_finished(struct ticket ticket);
void *new_event(void);
void record_event(void *event, void *stream);
void queue_behind_event(void *stream, void *event);
void finish_event(void *event);
void finish_stream(void *stream);
void finish_device(void);
void report_race(const char *what);
void require_idle_before_unmapping(void);
void deliver_to_device(const void *start, size_t size);

/* memory.c */
enum memory_kind { PAGEABLE, PINNED, DEVICE };
struct block {
    char *start;
    size_t size;
    enum memory_kind kind;
    int device;
    size_t charged;
    struct ledger *ledger; /* if it is shared */
    size_t offset;         /* in its owner's file, if it is shared */
};
struct shared_block {
    int process, descriptor;
    size_t offset, size;
};

struct block find_block(const void *address);
bool charge(int device, long size);
size_t free_bytes(void);
void *reserve_addresses(size_t size);
void map_pages(void *start, size_t size);
void unmap_pages(void *start, size_t size);
void *allocate_device(size_t size);
void free_device(void *start);
void pin(void *start, size_t size);
size_t unpin(void *start);
bool export_block(void *start, struct shared_block *shared);
void *import_block(const struct shared_block *shared);
void null_gpu_clear(void *start, size_t size);

/* sharing.c */
struct ledger *open_ledger(int owner, int descriptor);
void null_gpu_use(const char *address, size_t size, void *stream);
void null_gpu_read(const char *address, size_t size, void *stream);
void require_unused_before_freeing(struct block block);
void forget_finished_uses(void);
