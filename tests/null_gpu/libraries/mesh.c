/* Ranks meet on abstract Unix sockets and pass each message as an anonymous file, so a kill leaves nothing behind. */
#include "mesh.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#define PATIENCE_SECONDS 600
#define RETRY_MICROSECONDS 10000

struct header {
    int kind;
    size_t size;
};

/* A header with a descriptor attached, laid out for sendmsg and recvmsg. */
struct envelope {
    struct header header;
    struct iovec part;
    struct msghdr message;
    _Alignas(struct cmsghdr) char attachment[CMSG_SPACE(sizeof(int))];
};

static struct msghdr *lay_out(struct envelope *envelope) {
    envelope->part = (struct iovec){&envelope->header, sizeof envelope->header};
    envelope->message = (struct msghdr){
        .msg_iov = &envelope->part,
        .msg_iovlen = 1,
        .msg_control = envelope->attachment,
        .msg_controllen = sizeof envelope->attachment,
    };
    return &envelope->message;
}

static bool fail(const struct mesh *mesh, int peer, const char *what) {
    fprintf(stderr, "null GPU: rank %d of %d: rank %d %s\n", mesh->rank, mesh->size, peer, what);
    return false;
}

static int patient(int descriptor) {
    struct timeval patience = {PATIENCE_SECONDS};
    setsockopt(descriptor, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience);
    setsockopt(descriptor, SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof patience);
    return descriptor;
}

static int new_socket(void) { return patient(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0)); }

static struct sockaddr_un address_of(const char *name, int rank) {
    struct sockaddr_un address = {AF_UNIX};
    snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "null-gpu-%s-%d", name, rank);
    return address;
}

static bool call(struct mesh *mesh, const char *name, int peer) {
    struct sockaddr_un address = address_of(name, peer);
    int line = mesh->to[peer] = mesh->from[peer] = new_socket();
    for (long waited = 0; connect(line, (struct sockaddr *)&address, sizeof address); waited += RETRY_MICROSECONDS) {
        if (waited > PATIENCE_SECONDS * 1000000L) return fail(mesh, peer, "never joined");
        usleep(RETRY_MICROSECONDS);
    }
    return send(line, &mesh->rank, sizeof mesh->rank, MSG_NOSIGNAL) > 0;
}

static bool answer(struct mesh *mesh, int listener) {
    int peer;
    int line = patient(TEMP_FAILURE_RETRY(accept4(listener, NULL, NULL, SOCK_CLOEXEC)));
    if (TEMP_FAILURE_RETRY(recv(line, &peer, sizeof peer, 0)) <= 0) return fail(mesh, mesh->rank, "waited in vain");
    mesh->to[peer] = mesh->from[peer] = line;
    return true;
}

/* Each rank calls those below it and answers those above. */
bool mesh_join(struct mesh *mesh, const char *name) {
    int own[2];
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, own)) return fail(mesh, mesh->rank, "has no sockets");
    mesh->to = calloc(mesh->size, sizeof(int));
    mesh->from = calloc(mesh->size, sizeof(int));
    mesh->to[mesh->rank] = patient(own[0]);
    mesh->from[mesh->rank] = patient(own[1]);

    struct sockaddr_un address = address_of(name, mesh->rank);
    int listener = new_socket();
    bool is_joined = !bind(listener, (struct sockaddr *)&address, sizeof address) && !listen(listener, mesh->size);
    for (int peer = 0; is_joined && peer < mesh->rank; peer++) is_joined = call(mesh, name, peer);
    for (int peer = mesh->rank + 1; is_joined && peer < mesh->size; peer++) is_joined = answer(mesh, listener);
    close(listener);
    return is_joined;
}

void mesh_leave(struct mesh *mesh) {
    if (!mesh->to) return;
    close(mesh->from[mesh->rank]);
    for (int peer = 0; peer < mesh->size; peer++) close(mesh->to[peer]);
}

bool mesh_send(struct mesh *mesh, int peer, int kind, const void *data, size_t size) {
    int file = memfd_create("null-gpu-message", MFD_CLOEXEC);
    for (size_t done = 0; done < size;) {
        ssize_t written = write(file, (const char *)data + done, size - done);
        if (written <= 0) return fail(mesh, mesh->rank, "sent from memory that is not there");
        done += written;
    }
    struct envelope envelope = {{kind, size}};
    struct cmsghdr *attachment = CMSG_FIRSTHDR(lay_out(&envelope));
    *attachment = (struct cmsghdr){CMSG_LEN(sizeof file), SOL_SOCKET, SCM_RIGHTS};
    memcpy(CMSG_DATA(attachment), &file, sizeof file);
    ssize_t sent = TEMP_FAILURE_RETRY(sendmsg(mesh->to[peer], &envelope.message, MSG_NOSIGNAL));
    close(file);
    return sent > 0 || fail(mesh, peer, "is gone");
}

bool mesh_receive(struct mesh *mesh, int peer, int kind, void *data, size_t size) {
    struct envelope envelope;
    ssize_t received = TEMP_FAILURE_RETRY(recvmsg(mesh->from[peer], lay_out(&envelope), MSG_CMSG_CLOEXEC));
    if (received <= 0 || !CMSG_FIRSTHDR(&envelope.message)) return fail(mesh, peer, "is gone, or sent nothing in time");
    int file;
    memcpy(&file, CMSG_DATA(CMSG_FIRSTHDR(&envelope.message)), sizeof file);
    bool matches = envelope.header.kind == kind && envelope.header.size == size;
    size_t done = 0;
    while (matches && done < size) {
        ssize_t read = pread(file, (char *)data + done, size - done, done);
        if (read <= 0) break;
        done += read;
    }
    close(file);
    if (!matches) return fail(mesh, peer, "is in another operation, or in one of another size");
    return done == size || fail(mesh, mesh->rank, "received into memory that is not there");
}
