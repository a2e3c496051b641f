/* NCCL's arithmetic, element by element. */
#pragma once

#include <nccl.h>

size_t element_bytes(ncclDataType_t type);
long double load_element(const void *array, size_t index, ncclDataType_t type);
void scale(void *array, size_t count, ncclDataType_t type, long double factor);
void reduce(void *result, const void *parts, int part_count, size_t count, ncclDataType_t type, ncclRedOp_t operation);
