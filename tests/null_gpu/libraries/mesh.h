/* Ordered messages among a set of processes. A send does not wait for its receiver. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

struct mesh {
    int rank, size;
    int *to, *from; /* a socket for each rank; they differ only for this rank's own */
};

bool mesh_join(struct mesh *mesh, const char *name);
void mesh_leave(struct mesh *mesh);
bool mesh_send(struct mesh *mesh, int peer, int kind, const void *data, size_t size);
bool mesh_receive(struct mesh *mesh, int peer, int kind, void *data, size_t size);
