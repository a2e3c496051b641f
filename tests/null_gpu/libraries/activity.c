/* The work that a device is given. Launches and waits are only counted; copies also happen, at once. */
#include <stdlib.h>
#include <string.h>

#include "null_gpu.h"

/* Counting skips larger writes, so that the pages of a tensor of real size are never touched. */
#define SMALL_BYTES (64 << 10)

struct counters null_gpu_counters;
static __thread bool capturing;
static __thread bool rehearsing;

bool is_counting(void) {
    static int counting = -1;
    if (counting < 0) counting = !strcmp(getenv("NULL_GPU_MODE") ?: "", "count");
    return counting;
}

bool null_gpu_is_capturing(void) { return capturing; }

void set_capturing(bool value) { capturing = value; }

/* A rehearsal runs an operator's CUDA code with device memory left alone; aten.py then computes its result. */
bool null_gpu_is_rehearsing(void) { return rehearsing; }

void null_gpu_set_rehearsing(bool value) { rehearsing = value; }

int launch(void *stream) {
    queue_work(stream);
    COUNT(launches, 1);
    if (!rehearsing) COUNT(uncomputed_launches, 1);
    return 0;
}

int null_gpu_launch_computed(void *stream) {
    queue_work(stream);
    COUNT(launches, 1);
    return 0;
}

static int count_wait(void) {
    open_context(current_device());
    COUNT(waits, 1);
    return 0;
}

int wait_for_device(void) {
    finish_device();
    return count_wait();
}

int wait_for_stream(void *stream) {
    finish_stream(stream);
    return count_wait();
}

int wait_for_event(void *event) {
    finish_event(event);
    return count_wait();
}

static bool is_written(enum memory_kind kind, size_t size) {
    if (capturing || (rehearsing && kind == DEVICE)) return false;
    return !is_counting() || size <= SMALL_BYTES;
}

int copy_bytes(void *to, const void *from, size_t size, void *stream) {
    enum memory_kind target = find_block(to).kind;
    enum memory_kind source = find_block(from).kind;
    if (target == PAGEABLE || source == PAGEABLE) COUNT(pageable_copies, 1);
    if (target == DEVICE && source != DEVICE) COUNT(bytes_to_device, size);
    if (target != DEVICE && source == DEVICE) COUNT(bytes_to_host, size);
    null_gpu_launch_computed(stream);
    null_gpu_read(from, size, stream);
    null_gpu_use(to, size, stream);
    if (source == PINNED) deliver_to_device(from, size);
    if (target == PINNED) deliver_to_device(to, size);
    /* An uncomputed scalar is whatever was there before, and callers size their allocations by such scalars. */
    if (is_counting() && target != DEVICE && size <= sizeof(long)) memset(to, 0, size);
    else if (is_written(target, size)) memmove(to, from, size);
    if (target == PAGEABLE && !capturing) finish_stream(stream); /* such a copy returns only when it is over */
    return 0;
}

int set_bytes(void *to, int value, size_t size, void *stream) {
    null_gpu_launch_computed(stream);
    null_gpu_use(to, size, stream);
    if (!is_written(DEVICE, size)) return 0;
    if (value) memset(to, value, size);
    else null_gpu_clear(to, size);
    return 0;
}
