/* libnccl. Every operation sends at once and receives when its group ends, so it is over when the call returns.
 * When counting, a rank meets no peers and moves no data, so one process can play any rank of a large job. */
#include <nccl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>

#include "mesh.h"
#include "null_gpu.h"
#include "reduction.h"

#define EVERYONE (-1)
#define NOBODY (-2)
#define FACTORS 64

/* Ranks that call different operations get an error here, where real ones would hang or exchange garbage. */
enum kind { SEND, BROADCAST, ALL_GATHER, GATHER, SCATTER, ALL_TO_ALL, ALL_REDUCE, REDUCE, REDUCE_SCATTER };

struct ncclComm {
    struct mesh mesh;
    int device;
    long double factors[FACTORS]; /* of the latest pre-multiplied sums */
    unsigned factors_made;
};

struct operation {
    ncclComm_t comm;
    enum kind kind;
    size_t count; /* of the elements in one message */
    ncclDataType_t type;
    const void *input;
    int to;             /* a rank, EVERYONE or NOBODY */
    bool deals;         /* whether each receiver gets its own part of the input */
    void *output;
    int from;           /* a rank, EVERYONE or NOBODY */
    ncclRedOp_t reduction;
    cudaStream_t stream;
};

static __thread int group_depth;
static __thread struct operation *pending;
static __thread size_t pending_count;

static bool reduces(const struct operation *operation) { return operation->kind >= ALL_REDUCE; }

static bool send_parts(const struct operation *operation) {
    struct mesh *mesh = &operation->comm->mesh;
    size_t size = operation->count * element_bytes(operation->type);
    bool is_scaled = reduces(operation) && operation->reduction >= (ncclRedOp_t)ncclNumOps;
    bool is_sent = true;
    for (int peer = 0; is_sent && peer < mesh->size; peer++) {
        if (operation->to != EVERYONE && operation->to != peer) continue;
        const char *part = (const char *)operation->input + (operation->deals ? peer * size : 0);
        char *scaled = is_scaled ? memcpy(malloc(size), part, size) : NULL;
        if (scaled)
            scale(scaled, operation->count, operation->type, operation->comm->factors[operation->reduction - ncclNumOps]);
        is_sent = mesh_send(mesh, peer, operation->kind, scaled ?: part, size);
        free(scaled);
    }
    return is_sent;
}

static bool receive_parts(const struct operation *operation) {
    struct mesh *mesh = &operation->comm->mesh;
    size_t size = operation->count * element_bytes(operation->type);
    if (operation->from == NOBODY) return true;
    if (operation->from != EVERYONE) return mesh_receive(mesh, operation->from, operation->kind, operation->output, size);
    char *parts = reduces(operation) ? malloc(size * mesh->size) : operation->output;
    bool is_whole = true;
    for (int peer = 0; is_whole && peer < mesh->size; peer++)
        is_whole = mesh_receive(mesh, peer, operation->kind, parts + peer * size, size);
    if (reduces(operation)) {
        if (is_whole) reduce(operation->output, parts, mesh->size, operation->count, operation->type, operation->reduction);
        free(parts);
    }
    return is_whole;
}

static void note_work(const struct operation *operation) {
    size_t size = operation->count * element_bytes(operation->type);
    size_t ranks = operation->comm->mesh.size;
    bool gathers = operation->from == EVERYONE && !reduces(operation);
    queue_work(operation->stream);
    if (operation->to != NOBODY) null_gpu_use(operation->input, operation->deals ? ranks * size : size, operation->stream);
    if (operation->from != NOBODY) null_gpu_use(operation->output, gathers ? ranks * size : size, operation->stream);
}

/* A group that was posted during a capture, which each replay of its graph carries out. */
struct group {
    size_t count;
    struct operation operations[];
};

static void (*on_captured)(struct group *);

void null_gpu_on_captured_group(void (*function)(struct group *)) { on_captured = function; }

static ncclResult_t carry_out(const struct operation *operations, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (!send_parts(&operations[i])) return ncclRemoteError;
    for (size_t i = 0; i < count; i++)
        if (!receive_parts(&operations[i])) return ncclRemoteError;
    return ncclSuccess;
}

ncclResult_t null_gpu_replay_group(struct group *group) { return carry_out(group->operations, group->count); }

ncclResult_t ncclGroupStart(void) {
    group_depth++;
    return ncclSuccess;
}

ncclResult_t ncclGroupEnd(void) {
    if (--group_depth || !pending_count) return ncclSuccess;
    size_t count = pending_count;
    pending_count = 0;
    null_gpu_launch_computed(pending->stream);
    for (size_t i = 0; i < count; i++) note_work(&pending[i]);
    if (is_counting()) return ncclSuccess;
    if (!null_gpu_is_capturing()) return carry_out(pending, count);
    if (on_captured) {
        struct group *group = malloc(sizeof *group + count * sizeof *pending);
        group->count = count;
        memcpy(group->operations, pending, count * sizeof *pending);
        on_captured(group);
    }
    return ncclSuccess;
}

static ncclResult_t post(cudaStream_t stream, struct operation operation) {
    operation.stream = stream;
    if (operation.to >= operation.comm->mesh.size || operation.from >= operation.comm->mesh.size) return ncclInvalidArgument;
    ncclGroupStart();
    pending = realloc(pending, (pending_count + 1) * sizeof operation);
    pending[pending_count++] = operation;
    return ncclGroupEnd();
}

static int everyone_at(int root, ncclComm_t comm) { return comm->mesh.rank == root ? EVERYONE : NOBODY; }

/* Operations */

ncclResult_t ncclSend(const void *input, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t stream) {
    return post(stream, (struct operation){comm, SEND, count, type, input, .to = peer, .from = NOBODY});
}

ncclResult_t ncclRecv(void *output, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t stream) {
    return post(stream, (struct operation){comm, SEND, count, type, .to = NOBODY, .output = output, .from = peer});
}

ncclResult_t ncclBroadcast(const void *input, void *output, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                           cudaStream_t stream) {
    int to = everyone_at(root, comm);
    return post(stream, (struct operation){comm, BROADCAST, count, type, input, to, .output = output, .from = root});
}

ncclResult_t ncclBcast(void *buffer, size_t count, ncclDataType_t type, int root, ncclComm_t comm, cudaStream_t stream) {
    return ncclBroadcast(buffer, buffer, count, type, root, comm, stream);
}

ncclResult_t ncclAllGather(const void *input, void *output, size_t count, ncclDataType_t type, ncclComm_t comm,
                           cudaStream_t stream) {
    return post(stream, (struct operation){comm, ALL_GATHER, count, type, input, EVERYONE, .output = output, .from = EVERYONE});
}

ncclResult_t ncclGather(const void *input, void *output, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                        cudaStream_t stream) {
    int from = everyone_at(root, comm);
    return post(stream, (struct operation){comm, GATHER, count, type, input, root, .output = output, .from = from});
}

ncclResult_t ncclScatter(const void *input, void *output, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                         cudaStream_t stream) {
    int to = everyone_at(root, comm);
    return post(stream, (struct operation){comm, SCATTER, count, type, input, to, .deals = true, output, root});
}

ncclResult_t ncclAlltoAll(const void *input, void *output, size_t count, ncclDataType_t type, ncclComm_t comm,
                          cudaStream_t stream) {
    return post(stream, (struct operation){comm, ALL_TO_ALL, count, type, input, EVERYONE, .deals = true, output, EVERYONE});
}

ncclResult_t ncclAllReduce(const void *input, void *output, size_t count, ncclDataType_t type, ncclRedOp_t reduction,
                           ncclComm_t comm, cudaStream_t stream) {
    return post(stream, (struct operation){comm, ALL_REDUCE, count, type, input, EVERYONE, .output = output, EVERYONE, reduction});
}

ncclResult_t ncclReduce(const void *input, void *output, size_t count, ncclDataType_t type, ncclRedOp_t reduction,
                        int root, ncclComm_t comm, cudaStream_t stream) {
    int from = everyone_at(root, comm);
    return post(stream, (struct operation){comm, REDUCE, count, type, input, root, .output = output, from, reduction});
}

ncclResult_t ncclReduceScatter(const void *input, void *output, size_t count, ncclDataType_t type, ncclRedOp_t reduction,
                               ncclComm_t comm, cudaStream_t stream) {
    return post(
        stream,
        (struct operation){comm, REDUCE_SCATTER, count, type, input, EVERYONE, .deals = true, output, EVERYONE, reduction});
}

ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t *reduction, void *factor, ncclDataType_t type,
                                      ncclScalarResidence_t residence, ncclComm_t comm) {
    unsigned slot = comm->factors_made++ % FACTORS;
    comm->factors[slot] = load_element(factor, 0, type);
    *reduction = ncclNumOps + slot;
    return ncclSuccess;
}

/* Communicators */

ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
    unsigned long number;
    if (getrandom(&number, sizeof number, 0) < 0) return ncclSystemError;
    *id = (ncclUniqueId){0};
    sprintf(id->internal, "%lx", number);
    return ncclSuccess;
}

/* NCCL refuses a communicator with two ranks on one card. */
static ncclResult_t check_cards(ncclComm_t comm) {
    int card = card_of(comm->device);
    int cards[comm->mesh.size];
    struct operation exchange = {comm, ALL_GATHER, 1, ncclInt32, &card, EVERYONE, .output = cards, .from = EVERYONE};
    if (!send_parts(&exchange) || !receive_parts(&exchange)) return ncclRemoteError;
    for (int peer = 0; peer < comm->mesh.size; peer++) {
        if (peer == comm->mesh.rank || cards[peer] != card) continue;
        fprintf(stderr, "null GPU: Duplicate GPU detected: ranks %d and %d are on card %d\n", comm->mesh.rank, peer, card);
        return ncclInvalidUsage;
    }
    return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t *made, int size, ncclUniqueId id, int rank) {
    ncclComm_t comm = *made = calloc(1, sizeof *comm);
    comm->mesh = (struct mesh){rank, size};
    comm->device = current_device();
    open_context(comm->device);
    if (is_counting()) return ncclSuccess;
    return mesh_join(&comm->mesh, id.internal) ? check_cards(comm) : ncclRemoteError;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *made, int size, ncclUniqueId id, int rank, ncclConfig_t *config) {
    return ncclCommInitRank(made, size, id, rank);
}

ncclResult_t ncclCommInitRankScalable(ncclComm_t *made, int size, int rank, int id_count, ncclUniqueId *ids,
                                      ncclConfig_t *config) {
    return ncclCommInitRank(made, size, ids[0], rank);
}

ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t *made, ncclConfig_t *config) {
    struct member {
        int color, key;
        ncclUniqueId id;
    } own = {color, key}, members[comm->mesh.size];
    if (is_counting()) return ncclInvalidUsage; /* there are no peers to ask for their colours */
    ncclGetUniqueId(&own.id);
    struct operation exchange = {comm, ALL_GATHER, sizeof own, ncclInt8, &own, EVERYONE, .output = members, EVERYONE};
    if (!send_parts(&exchange) || !receive_parts(&exchange)) return ncclRemoteError;
    *made = NULL;
    if (color == NCCL_SPLIT_NOCOLOR) return ncclSuccess;
    int size = 0;
    int rank = 0;
    for (int peer = 0; peer < comm->mesh.size; peer++) {
        if (members[peer].color != color) continue;
        if (!size++) own.id = members[peer].id;
        rank += members[peer].key < key || (members[peer].key == key && peer < comm->mesh.rank);
    }
    return ncclCommInitRank(made, size, own.id, rank);
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
    if (comm) mesh_leave(&comm->mesh);
    return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) { return ncclCommDestroy(comm); }

/* The body of a function that hands one value back through a pointer. */
#define ANSWER(pointer, value) { *(pointer) = (value); return ncclSuccess; }

ncclResult_t ncclGetVersion(int *version) ANSWER(version, NCCL_VERSION_CODE)
ncclResult_t ncclCommCount(ncclComm_t comm, int *size) ANSWER(size, comm->mesh.size)
ncclResult_t ncclCommUserRank(ncclComm_t comm, int *rank) ANSWER(rank, comm->mesh.rank)
ncclResult_t ncclCommCuDevice(ncclComm_t comm, int *device) ANSWER(device, comm->device)
ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *error) ANSWER(error, ncclSuccess)
const char *ncclGetErrorString(ncclResult_t error) { return "the null GPU's NCCL failed; it printed why"; }
const char *ncclGetLastError(ncclComm_t comm) { return ""; }
